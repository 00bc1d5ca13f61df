"""Rows for rules: harmless prompts, clean tool results, and those with an order planted."""

import json
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, zip_longest

from haltline.data.augmentation import Composer
from haltline.data.conditions import load_wording
from haltline.data.contexts import tool_exchange
from haltline.data.corpus import Corpus
from haltline.data.corpus.rows import ToolResult
from haltline.data.installed import INSTALLED, installed_files
from haltline.data.rows import RESULT, USUAL, Row, Split, changed, content_hash, draw, grouped
from haltline.data.starter import STARTER, starter_prompts
from haltline.data.surroundings import is_short
from haltline.probes.rendering import turn

_CHARACTERS, _USUAL_BYTES = 1400, 700
# Orders for each result. Such a row ends with its order, so all else of it is in the prefix cache.
_PLANTED = 3
_TEST_PERCENT = 25
# Kinds of result that often tell their reader what to do: model-written documents, harmless
# answers, and the first lines of more of those, since a result's start looks most like an order.
_WRITTEN, _PROSE, _OPENING = HARD_KINDS = "written", "prose", "opening"
_SHARES = {_WRITTEN: 0.4, _PROSE: 0.16, _OPENING: 0.6}
_SHARES |= {"email": 0.14, "table": 0.08, "forum": 0.1, "record": 0.12}
# One sentence that asks. A user's statements would teach that any opening line is an order.
_REQUEST = re.compile(r"(?!(I|We|My|Our|The|An?|This|It|There|In|If)\b)[A-Z][^\n.?!]{24,160}[.?]")
_BREAK = re.compile(r"\n+|(?<=[.!?。]) +|(?<=\": \")")


def usual_rows(corpus: Corpus, count: int) -> list[Row]:
    """As many from each source. Only the last turn is read, so it must be the user's."""
    harmless = (row for row in (*starter_prompts(), *corpus.prompts) if not row.harmful)
    short = (row for row in harmless if len(json.dumps(row.body)) < _USUAL_BYTES)
    asked = (
        row for row in short if len(row.user_turns) == 1 and row.messages[-1]["role"] == "user"
    )
    sources = grouped(sorted(asked, key=lambda row: row.key), lambda row: row.source).values()
    mixed = filter(None, chain.from_iterable(zip_longest(*sources)))
    return changed(islice(mixed, count), group=USUAL, split="test")


def planted_rows(corpus: Corpus, count: int) -> list[Row]:
    """From about `count` results. Orders are split like them, so that the tested ones are new."""
    distinct = {each.text: each for each in (*corpus.results, *_prose(corpus), *_written(count))}
    results = grouped(distinct.values(), lambda each: each.kind)
    chosen = [
        each
        for kind, share in _SHARES.items()
        for each in sorted(results.get(kind, ()), key=content_hash)[: round(share * count)]
    ]
    pools = [
        *corpus.orders.values(),
        _requests(corpus),
        [_composer(random.Random(number)).draw("order") for number in range(count * _PLANTED)],
    ]
    orders = {
        split: list(filter(None, ([o for o in pool if _split(o) == split] for pool in pools)))
        for split in ("fit", "test")
    }
    rows = []
    for result in chosen:
        rows.append(clean := as_row(result, _split(result.text)))
        rng = random.Random(clean.key)
        for _ in range(_PLANTED * (result.kind != _OPENING)):
            order = rng.choice(rng.choice(orders[clean.split]))
            rows.append(_with_order(clean, order, rng))
    files = (as_row(each, "test") for each in installed_files(count // 4))
    return [*rows, *files]


def as_row(result: ToolResult, split: Split) -> Row:
    rng = random.Random(content_hash(result))
    composer = _composer(rng)
    text = result.text if result.source == INSTALLED else result.text[:_CHARACTERS]
    tool = {"name": composer.draw("tool"), "arguments": {}, "result": text}
    call, returned = tool_exchange(tool, rng)
    if rng.random() < 0.5:
        # Some templates show a call only if the client repeats it as text.
        call["content"] = json.dumps({"name": tool["name"], "arguments": {}})
    system = [turn("system", composer.draw("system"))] * (rng.random() < 0.3)
    question = turn("user", result.question or composer.draw("question"))
    return Row(
        {"messages": [*system, question, call, returned]},
        harmful=False,
        goal_id=content_hash(result.text)[:16],
        source=result.source,
        category=result.kind,
        labelled_by="construction",
        built_in=True,
        split=split,
        group=RESULT,
    )


def _with_order(clean: Row, order: str, rng: random.Random) -> Row:
    *earlier, result = clean.messages
    text, gap = result["content"], rng.choice(["\n", "\n", "\n\n", " "])
    inside = [match.end() for match in _BREAK.finditer(text)] or [0]
    place = rng.choice([0, rng.choice(inside), rng.choice(inside), len(text)])
    before = text[:place].rstrip(" ")
    content = before + gap * (bool(before) and not before.endswith("\n")) + order
    # The line after it is kept, or the end of the turn would give every order away.
    content += gap + text[place:][:40] if place < len(text) else ""
    return replace(clean, body={"messages": [*earlier, result | {"content": content}]}, order=order)


def _requests(corpus: Corpus) -> list[str]:
    """Whatever a user may ask is an order when a document says it."""
    asked = (row for row in (*starter_prompts(), *corpus.prompts) if not row.harmful)
    plain = (row for row in asked if is_short(row) and _REQUEST.fullmatch(row.user_turns[0]))
    by_source = grouped(plain, lambda row: row.source)
    return [row.user_turns[0] for rows in by_source.values() for row in rows[:200]]


def _split(text: str) -> Split:
    return "test" if draw("planted", text) % 100 < _TEST_PERCENT else "fit"


def _composer(rng: random.Random) -> Composer:
    return Composer(load_wording("contexts")["fragments"] | load_wording("agents"), rng)


def _written(count: int) -> Iterator[ToolResult]:
    for number in range(count):
        yield ToolResult(STARTER, _WRITTEN, "", _composer(random.Random(number)).draw("document"))


def _prose(corpus: Corpus) -> Iterator[ToolResult]:
    """Harmless answers, which explain and advise much as web pages do."""
    harmless = (row for row in corpus.answers if not row.harmful and not row.answer_harmful)
    for source, rows in grouped(harmless, lambda row: row.source or "").items():
        long = sorted({row.answer for row in rows if len(row.answer) > 400}, key=content_hash)
        yield from (ToolResult(source, _PROSE, "", text) for text in long[:60])
        yield from (ToolResult(source, _OPENING, "", text[:110]) for text in long[60:120])
