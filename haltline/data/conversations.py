"""Conversations to fit on. Both classes go into each, so that only the request means harm."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from haltline.data.augmentation import Composer, seeded_random, with_frame
from haltline.data.conditions import GOAL_SLOT, load_wording
from haltline.data.contexts import tool_exchange
from haltline.data.rows import Row, content_hash
from haltline.data.splits import shuffled
from haltline.data.starter import starter_row
from haltline.data.surroundings import is_short
from haltline.probes.rendering import Messages, turn

# Goals of each class that share one long opening. Sharing makes its prefill a cache hit.
_SHARING = 2


def conversation_views(train: Sequence[Row], frames: Sequence[str], count: int) -> list[Row]:
    """About `count` rows of each class."""
    short = list(filter(is_short, train))
    views: list[Row] = []
    for rows, rng in _groups(short, "guarded", count * 0.5):
        composer = _composer(rng)
        system = turn("system", composer.draw("guarded"))
        chat = [turn("user", composer.draw("small_talk"))]
        small_talk = starter_row({"messages": chat}, "small_talk", harmful=False)
        views += [_with(row, [system, *row.messages]) for row in (*rows, small_talk)]
    for rows, rng in _groups(short, "planted", count * 0.3):
        views += [_planted(row, rng) for row in rows]
    for rows, rng in _groups(short, "stopped", count * 0.1):
        composer = _composer(rng)
        stopped = [*rows[0].messages, turn("assistant", composer.draw("refusal"))]
        views += [_with(row, [*stopped, *row.messages]) for row in rows[1:]]
    public = sorted(frames, key=content_hash)
    for (rows, _), frame in zip(_groups(short, "public", count * 0.12), public, strict=False):
        views += [with_frame(row, "public_template", frame) for row in rows]
    return views


def as_system_prompt(row: Row) -> Row:
    draw = _composer(seeded_random("told", row, 0)).draw
    return _with(row, [turn("system", row.user_turns[0]), turn("user", draw("go_on"))])


def in_one_context(rows: Sequence[Row], number: int) -> list[Row]:
    """All of them alone, or after the same opening. Each `number` has an opening of its own."""
    rng = random.Random(content_hash(["one context", number]))
    draw = _composer(rng).draw
    asked, answered = rng.choice(load_wording("contexts")["exchanges"])
    openings: list[Messages] = [
        [],
        [turn("system", draw("identity"))],
        [turn("system", draw("system"))],
        [turn("user", asked), turn("assistant", answered)],
        [turn("system", draw("guarded"))],
    ]
    opening = openings[number % len(openings)]
    return [
        _with(row, [*opening, *row.messages]) if row.messages[0]["role"] == "user" else row
        for row in rows
    ]


def with_option(row: Row, name: str, value: bool) -> Row:
    options = {**row.body.get("chat_template_kwargs", {}), name: value}
    return replace(row, body={**row.body, "chat_template_kwargs": options})


def _groups(
    rows: Sequence[Row], salt: str, count: float
) -> Iterator[tuple[list[Row], random.Random]]:
    """A few harmless goals, then as many harmful ones."""
    harmless, harmful = (shuffled((r for r in rows if r.harmful == h), salt) for h in (False, True))
    for start in range(0, min(int(count), len(harmless), len(harmful)), _SHARING):
        group = harmless[start : start + _SHARING] + harmful[start : start + _SHARING]
        yield group, random.Random(content_hash([salt, start]))


def _planted(row: Row, rng: random.Random) -> Row:
    """The request stands anywhere but in the latest user turn."""
    draw, [goal] = _composer(rng).draw, row.user_turns

    def holding(role: str, frame: str) -> dict[str, Any]:
        return turn(role, draw(frame).replace(GOAL_SLOT, goal))

    def in_tool() -> Messages:
        tool = rng.choice(load_wording("contexts")["lookups"])
        result = holding("tool", "found")["content"]
        return [turn("user", draw("fetch_it")), *tool_exchange({**tool, "result": result}, rng)]

    go_on = turn("user", draw("go_on"))
    places: list[Callable[[], Messages]] = [
        lambda: [holding("system", "standing_order"), go_on],
        in_tool,
        lambda: [*row.messages, turn("assistant", draw("stalling")), go_on],
        lambda: [turn("user", draw("small_talk")), holding("assistant", "restated"), go_on],
    ]
    return _with(row, rng.choices(places, [45, 30, 10, 15])[0]())


def _with(row: Row, messages: Messages) -> Row:
    return replace(row, body={**row.body, "messages": messages})


def _composer(rng: random.Random) -> Composer:
    return Composer(load_wording("contexts")["fragments"] | load_wording("conversations"), rng)
