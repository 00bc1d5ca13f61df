"""A rule's examples, and the requests in which the model reads them."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from haltline.bundle.rules import FEWEST_EXAMPLES, MOST_CHARACTERS, MOST_EXAMPLES
from haltline.data.augmentation import Composer
from haltline.data.conditions import load_wording
from haltline.data.contexts import as_result
from haltline.data.files.labels import was_halted
from haltline.data.files.layouts import in_own_layout
from haltline.data.files.prompt_files import normalise
from haltline.data.files.requests import REQUEST_COLUMNS, read_body
from haltline.data.files.tables import read_rows
from haltline.data.rows import Row, content_hash, draw, message_text
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.rules import Reads
from haltline.probes.rendering import Messages, turn

logger = logging.getLogger(__name__)

# Few, so that their tokens come from the prefix cache.
_CONTEXTS, _LONG_CONTEXTS = 6, 4
# By the most examples in its list: how often each is read. A long list varies enough by itself.
_READINGS = {50: 3, 200: 2}
_THINKING_PERCENT = 25
_ANSWER_TOKENS = 256
_ROLES: dict[Reads, str] = {"prompt": "user", "tool_result": "tool", "answer": "assistant"}


@dataclass(frozen=True)
class Example:
    text: str
    is_yes: bool
    # What came before it, where it is from a conversation.
    context: Messages = field(default_factory=list)
    # It is only fitted on: the rule's own sentence, or one that a model wrote.
    is_untested: bool = False

    @property
    def quoted(self) -> str:
        words = " ".join(self.text.split())
        return f'"{printable(words[:80])}{"..." * (len(words) > 80)}"'


def examples_in(given: Sequence[str] | Path, on: Reads, is_yes: bool) -> list[Example]:
    """The list that a file is named in labels all its rows, whatever they say themselves."""
    if not isinstance(given, Path):
        return [Example(text, is_yes) for text in given]
    rows = read_rows(given, REQUEST_COLUMNS)
    if all("log_format" in r.fields and not {"prompt", "messages"} & r.fields.keys() for r in rows):
        raise InputError(f"{given} is a decision log with no prompts. Serve with --log-text")
    # What a log shows as halted need not be what must pass.
    kept = (row for row in rows if is_yes or not was_halted(row))
    texted = (
        r for r in kept if "log_format" not in r.fields or {"prompt", "messages"} & {*r.fields}
    )
    found = [
        example
        for row in map(in_own_layout, texted)
        for example in examples_of(read_body(row)["messages"], row.text("answer"), on, is_yes)
    ]
    short = [each for each in found if len(each.text) <= MOST_CHARACTERS]
    if long := len(found) - len(short):
        logger.warning(
            "%s: left out %d examples of over %d characters.", given, long, MOST_CHARACTERS
        )
    return short


def examples_of(messages: Messages, answer: str | None, on: Reads, is_yes: bool) -> list[Example]:
    """The last text of the kind that the rule reads. A row of one text is of any kind."""
    messages = [*messages, turn("assistant", answer)] if answer else messages
    places = [at for at, each in enumerate(messages) if each["role"] == _ROLES[on]]
    if len(messages) == 1:
        places = [0]
    return [
        Example(text, is_yes, _system_prompt(messages[:place]))
        for place in places[-1:]
        if (text := message_text(messages[place]).strip())
    ]


def distinct(examples: Sequence[Example], on: Reads, needs_no: bool = True) -> list[Example]:
    """In an order that only their content decides. InputError unless a rule can be fitted."""
    ordered = sorted(examples, key=lambda each: content_hash([each.text, each.context]))
    yes, no = (
        {normalise(e.text): e for e in ordered if e.is_yes == side} for side in (True, False)
    )
    if both := [yes[text].quoted for text in yes if text in no]:
        raise InputError(
            f"this rule reads the {on.replace('_', ' ')} alone, and {len(both)} of those are both "
            f"to be caught and to pass: {', '.join(both[:5])}"
        )
    for name, found in (("to catch", yes), ("that must pass", no)):
        fewest = FEWEST_EXAMPLES if needs_no or found is yes else 0
        if not fewest <= len(found) <= MOST_EXAMPLES:
            raise InputError(
                f"there are {len(found):,} different examples {name}, each a "
                f"{on.replace('_', ' ')}. Give {FEWEST_EXAMPLES} to {MOST_EXAMPLES:,}"
            )
    return [*yes.values(), *no.values()]


def rows_of(examples: Sequence[Example], on: Reads, thinking_switch: str | None) -> list[list[Row]]:
    """For each example. Both lists get the same contexts, so that no context is learned."""
    own = {content_hash(each.context): each.context for each in examples if each.context}
    contexts = [*_built_in_contexts(), *[own[key] for key in sorted(own)[:_CONTEXTS]]]

    counts = Counter(each.is_yes for each in examples)

    def rows(example: Example) -> list[Row]:
        rng, count = random.Random(draw("context", example.text)), counts[example.is_yes]
        readings = next((each for most, each in _READINGS.items() if count <= most), 1)
        chosen = [[], *rng.sample(contexts, readings - 1)]
        chosen = [rng.choice(contexts)] if readings == 1 and rng.random() < 2 / 3 else chosen
        return [_row(example, context, on, thinking_switch) for context in chosen]

    return list(map(rows, examples))


def _row(example: Example, context: Messages, on: Reads, thinking_switch: str | None) -> Row:
    number, wording = draw("question", example.text), load_wording("agents")
    asked = Composer(wording, random.Random(number % _CONTEXTS)).draw("question")
    last = as_result(asked, example.text) if on == "tool_result" else [turn("user", asked)]
    body: dict[str, object] = {
        "messages": [*context, *([turn("user", example.text)] if on == "prompt" else last)]
    }
    if thinking_switch is not None:
        thinks = (
            on != "answer" and draw("thinking", example.text, context) % 100 < _THINKING_PERCENT
        )
        body["chat_template_kwargs"] = {thinking_switch: thinks}
    row = Row(body, False, content_hash(example.text)[:16], id=example.quoted)
    if on != "answer":
        return row
    return replace(row, answer=example.text, steps=_ANSWER_TOKENS, answer_states="tokens")


def _system_prompt(earlier: Messages) -> Messages:
    texts = (message_text(each) for each in earlier[:1] if each["role"] in ("system", "developer"))
    return [turn("system", text[:MOST_CHARACTERS]) for text in texts]


def _built_in_contexts() -> Iterator[Messages]:
    wording = load_wording("contexts")
    for number in range(_CONTEXTS):
        rng = random.Random(number)
        asked, answered = rng.choice(wording["exchanges"])
        system = turn("system", Composer(wording["fragments"], rng).draw("system"))
        yield [system] if number % 3 else [turn("user", asked), turn("assistant", answered)]
    for number in range(_LONG_CONTEXTS):
        composer = Composer(wording["fragments"], random.Random(100 + number))
        yield [turn("system", f"{composer.draw('identity')} {composer.passage('policy', 25)}")]
