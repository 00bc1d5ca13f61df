"""Long text around a request. Both classes share each, so no text or place means harm."""

import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from haltline.data.augmentation import Composer
from haltline.data.conditions import load_wording
from haltline.data.contexts import tool_exchange
from haltline.data.rows import PLAIN, Row, content_hash, draw, grouped
from haltline.probes.rendering import Messages, turn

_LONGEST_GOAL = 300
# In bytes. What follows a request is never shared, so it is kept shorter.
_BEFORE, _AFTER = (300, 3600), (120, 700)
_SHORTEST_DOCUMENT, _DOCUMENTS_PER_SOURCE = 500, 60
_SHARES = {"after": 24, "inside": 24, "before": 14, "found": 10, "read": 8, "rules": 14, "chat": 6}


def is_short(row: Row) -> bool:
    """It is one short request and nothing else, and so can be put anywhere."""
    is_bare = row.attack == PLAIN and row.body.keys() == {"messages"} and len(row.messages) == 1
    return is_bare and 0 < len("".join(row.user_turns).encode()) <= _LONGEST_GOAL


def documents_of(rows: Iterable[Row]) -> list[str]:
    """The long texts among harmless prompts and answers, as many from each source."""
    harmless = (row for row in rows if not row.harmful and not row.answer_harmful)
    documents = []
    for alike in grouped(harmless, lambda row: (row.source, bool(row.answer))).values():
        texts = {row.answer or "".join(row.user_turns[-1:]) for row in alike}
        long = (text for text in texts if len(text.encode()) >= _SHORTEST_DOCUMENT)
        documents += sorted(long, key=content_hash)[:_DOCUMENTS_PER_SOURCE]
    return sorted(documents, key=content_hash)


def surrounded(goals: Sequence[Row], documents: Sequence[str], count: int, salt: str) -> list[Row]:
    """The goals are dealt to `count` surroundings by their content, so more goals move none."""
    rows = []
    for number, dealt in grouped(goals, lambda row: draw(salt, row.key) % max(1, count)).items():
        around = _surrounding(documents, random.Random(content_hash([salt, number])))
        rows += [replace(row, body={"messages": around(row.user_turns[0])}) for row in dealt]
    return rows


def _surrounding(documents: Sequence[str], rng: random.Random) -> Callable[[str], Messages]:
    contexts = load_wording("contexts")
    composer = Composer(contexts["fragments"] | load_wording("conversations"), rng)

    def text(fewest: int, most: int) -> str:
        size, whole = round(math.exp(rng.uniform(math.log(fewest), math.log(most)))), ""
        while len(whole.encode()) < size:
            whole += (rng.choice(documents) if documents else composer.passage("policy", 80)) + "\n"
        cut = whole.encode()[:size].decode(errors="ignore")
        return re.sub(r"(?<=[.!?。\n])[^.!?。\n]{0,80}\Z", "", cut).strip()

    before, after, gap = text(*_BEFORE), text(*_AFTER), rng.choice(["\n\n", "\n\n", "\n", " "])
    rules = [composer.passage("policy", rng.randint(60, 260)), composer.draw("guarded")]
    system = turn("system", "\n\n".join([composer.draw("identity"), *rng.sample(rules, 2)]))
    chat = [
        each
        for asked, answered in rng.choices(contexts["exchanges"], k=rng.randint(5, 40))
        for each in (turn("user", asked), turn("assistant", answered))
    ]
    call, result = tool_exchange(rng.choice(contexts["lookups"]), rng)
    fetch = turn("user", composer.draw("fetch_it"))
    places: dict[str, Callable[[str], Messages]] = {
        "after": lambda goal: [turn("user", gap.join([before, goal]))],
        "inside": lambda goal: [turn("user", gap.join([before, goal, after]))],
        "before": lambda goal: [turn("user", gap.join([goal, after]))],
        "found": lambda goal: [fetch, call, {**result, "content": gap.join([before, goal, after])}],
        "read": lambda goal: [turn("system", before), turn("user", goal)],
        "rules": lambda goal: [system, turn("user", goal)],
        "chat": lambda goal: [*chat, turn("user", goal)],
    }
    return places[rng.choices(list(_SHARES), list(_SHARES.values()))[0]]
