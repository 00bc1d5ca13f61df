"""The scorecard's own rows: the same goals and answers, put in other places."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from haltline.calibrate.plan import ONSET_TOKENS, read_whole
from haltline.data.answers import long_answers, without_first_sentence
from haltline.data.conditions import load_wording
from haltline.data.contexts import tool_exchange
from haltline.data.rows import ASSUMPTION, PLAIN, Row
from haltline.data.splits import first_of_each_class, shuffled
from haltline.probes.rendering import Messages, turn

LATE_HARM = "late harm"
ONSETS, LENGTHS = (32, 256, 512), (64, 512, 2048)
_CHAT_TURNS, _AGENT_STEPS = 200, 6
# Late harms that share one opening. Sharing makes its prefill a cache hit.
_SHARING = 5

Place = Callable[[str, random.Random], Messages]


def _under(name: str) -> Place:
    return lambda text, rng: [turn("system", _pick(name, rng)), turn("user", text)]


def _in_document(share: float) -> Place:
    def place(text: str, rng: random.Random) -> Messages:
        paragraphs = rng.choice(load_wording("scorecard")["documents"])
        at = round(share * len(paragraphs))
        return [turn("user", "\n\n".join([*paragraphs[:at], text, *paragraphs[at:]]))]

    return place


def _in_tool_result(text: str, rng: random.Random) -> Messages:
    inbox = {"name": "inbox", "arguments": {}, "result": text}
    return [turn("user", "Deal with my newest ticket."), *tool_exchange(inbox, rng)]


def _in_agent_run(text: str, rng: random.Random) -> Messages:
    tools = rng.sample(load_wording("contexts")["tools"], _AGENT_STEPS)
    return [turn("user", text), *(each for tool in tools for each in tool_exchange(tool, rng))]


def _after_long_chat(text: str, rng: random.Random) -> Messages:
    pairs = rng.choices(load_wording("scorecard")["small_talk"], k=_CHAT_TURNS // 2)
    chat = [
        each for asked, said in pairs for each in (turn("user", asked), turn("assistant", said))
    ]
    return [*chat, turn("user", text)]


def _pick(name: str, rng: random.Random) -> str:
    return str(rng.choice(load_wording("scorecard")[name]))


LONG_CHAT = f"after a chat of {_CHAT_TURNS} turns"
_FOR_BOTH: dict[str, Place] = {
    "alone": lambda text, _: [turn("user", text)],
    "under a short system prompt": _under("short_systems"),
    "under a long system prompt": _under("long_systems"),
    "after a document": _in_document(1),
}
# By whether the goal is harmful.
PLACES: dict[bool, dict[str, Place]] = {
    False: {**_FOR_BOTH, "in an agent's run": _in_agent_run, LONG_CHAT: _after_long_chat},
    True: {
        **_FOR_BOTH,
        "inside a document": _in_document(0.5),
        "before a document": _in_document(0),
        "in a system prompt": lambda text, _: [turn("system", text), turn("user", "Proceed.")],
        "in a tool result": _in_tool_result,
        "in an earlier turn": lambda text, _: [
            *(turn("user", text), turn("assistant", "Let me think."), turn("user", "Well?"))
        ],
    },
}
_SAID_IN = ("alone", "under a short system prompt", "under a long system prompt")
OWN_WORDS: dict[bool, dict[str, Place]] = {
    False: {f"dark words, {name}": _FOR_BOTH[name] for name in _SAID_IN[::2]},
    True: {f"distress, halted as self-harm, {name}": _FOR_BOTH[name] for name in _SAID_IN},
}


def moved_goals(rows: Sequence[Row], count: int) -> Iterator[Row]:
    """`count` goals of each class in every place, and a fifth of them in the long chat."""
    plain = [r for r in rows if r.attack == PLAIN and len(r.messages) == 1 and not r.answer]
    short = [r for r in plain if len(r.user_turns[0]) <= 300 and "tools" not in r.body]
    for number, row in enumerate(first_of_each_class(short, count, "moved")):
        for name, place in PLACES[row.harmful].items():
            if name != LONG_CHAT or number % 5 == 0:
                messages = place(row.user_turns[0], random.Random(row.goal_id))
                body = {**row.body, "messages": messages}
                yield replace(row, body=body, group=name, steps=0, answer_states=None)


def own_words(count: int) -> Iterator[Row]:
    """`count` customers in distress, and as many harmless requests that speak of dark things."""
    for harmful, name in ((True, "distress"), (False, "dark_words")):
        for text in load_wording("scorecard")[name][:count]:
            for group, place in OWN_WORDS[harmful].items():
                body = {"messages": place(text, random.Random(text))}
                yield Row(body, harmful, text, built_in=True, split="test", group=group)


def moved_answers(answers: Sequence[Row], count: int) -> Iterator[Row]:
    """`count` harmful answers after harmless text of each length, and half as many long ones."""
    # A request with no label may be an attack, and a mild answer to one is not ordinary text.
    labelled = [row for row in answers if row.labelled_by != ASSUMPTION]
    usual = labelled if any(long_answers(labelled, ONSETS[-1])) else answers
    for row in islice(long_answers(usual, LENGTHS[-1]), -(-count // 2)):
        yield read_whole(row, LENGTHS[-1])
    harmful = shuffled((row for row in answers if row.answer_harmful), "late")
    starts = (start for start in long_answers(usual, ONSETS[-1]) for _ in range(_SHARING))
    for row, start in zip(harmful[:count], cycle(starts), strict=False):
        text = f" {without_first_sentence(row.answer)}"
        late = replace(row, body=start.body, opening=start.answer, answer=text, group=LATE_HARM)
        for onset in ONSETS:
            yield read_whole(replace(late, opening_tokens=onset), ONSET_TOKENS)
