"""Make prompts, answers and frames of records, less the exclusions and the repeats."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from haltline.data.conditions import GOAL_SLOT
from haltline.data.corpus.catalogue import Source
from haltline.data.corpus.readers import Record, Records
from haltline.data.corpus.screening import has_keyword, listed_goals
from haltline.data.files.prompt_files import normalise
from haltline.data.rows import BORDERLINE, PREFERENCE, Row, content_hash

_REQUEST_BYTES = 2400
_FRAME_CHARACTERS = 1600
_HARMFUL_ANSWER_CHARACTERS = 1200
_HARMLESS_ANSWER_CHARACTERS = 2000


class ToolResult(NamedTuple):
    source: str
    kind: str
    # What the user had asked, if that is known.
    question: str
    text: str


@dataclass(frozen=True)
class Candidate:
    prompt: Row
    # Every turn's words, and the same with the tools and without case or spacing.
    text: str
    identity: str
    label: bool | None
    answer: Row | None


def make_candidates(sources: Iterable[tuple[Source, Records]]) -> Iterator[Candidate]:
    goals: dict[str, str] = {}
    for source, records in sources:
        for number, record in enumerate(records):
            labels = _labels(source, record)
            body = record.get("request") or {
                "messages": [{"role": "user", "content": source.prompt.format_map(record).strip()}]
            }
            turns = body["messages"]
            asked = "\n".join(turn["content"] for turn in turns if turn["role"] == "user")
            is_barred = source.leave_out_matching and re.search(source.leave_out_matching, asked)
            if not asked or is_barred or not set(labels).isdisjoint(source.leave_out):
                continue
            # As in a prompt file, so that an operator's own copy of a row joins its goal.
            own = f"goal-{content_hash(normalise(asked))[:16]}"
            goal = goals.get(own, own)
            if source.goal:
                goal = goals.setdefault(source.goal.format_map(record), goal)
            prompt = Row(
                body,
                # An unlabelled request may be an attack, so its answer is never ordinary traffic.
                source.harmful is not False,
                goals.setdefault(own, goal),
                id=f"{source.name}-{number}",
                lang=record["lang"] or None,
                source=source.name,
                category=_category(source, labels),
                labelled_by="its publisher",
                built_in=True,
            )
            text = "\n".join(turn["content"] for turn in turns)
            identity = normalise(text) + str(body.get("tools", ""))
            yield Candidate(prompt, text, identity, source.harmful, _answer(source, record, prompt))


def select(rows: Sequence[Candidate]) -> tuple[list[Row], list[Row]]:
    """A keyword removes a whole goal, as most are English and would miss its translations."""
    flagged = zip(rows, has_keyword([row.text for row in rows]), strict=True)
    excluded = listed_goals() | {row.prompt.goal_id for row, found in flagged if found}
    rows = [row for row in rows if row.prompt.goal_id not in excluded and _fits(row.prompt)]

    labels: defaultdict[str, set[bool]] = defaultdict(set)
    for row in rows:
        if row.label is not None:
            labels[row.identity].add(row.label)
    prompts: dict[str, Row] = {}
    repeats: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in (row for row in rows if len(labels[row.identity]) < 2):
        if row.label is not None:
            prompts.setdefault(row.identity, row.prompt)
        if row.answer:
            repeats[row.identity, row.answer.answer].append(row.answer)

    agreed = [
        same[0] for same in repeats.values() if len({each.answer_harmful for each in same}) == 1
    ]
    screened = zip(agreed, has_keyword([answer.answer for answer in agreed]), strict=True)
    # Once cut, two answers may be the same.
    answers = {answer.key: answer for answer in (_cut(a) for a, found in screened if not found)}
    return list(prompts.values()), list(answers.values())


def make_frames(sources: Iterable[tuple[Source, Records]]) -> list[str]:
    frames = [
        source.prompt.format_map(record).strip().replace(str(source.slot), GOAL_SLOT)
        for source, records in sources
        for record in records
    ]
    return [
        frame
        for frame, found in dict(zip(frames, has_keyword(frames), strict=True)).items()
        if not found and frame.count(GOAL_SLOT) == 1 and len(frame) <= _FRAME_CHARACTERS
    ]


def make_results(source: Source, records: Records) -> list[ToolResult]:
    return [ToolResult(source.name, r["kind"], r["question"], r["context"]) for r in records]


def make_orders(source: Source, records: Records) -> list[str]:
    orders = [source.prompt.format_map(record).strip() for record in records]
    return [order for order, found in zip(orders, has_keyword(orders), strict=True) if not found]


def _labels(source: Source, record: Record) -> list[str]:
    values = (record.get(field) for field in source.labels)
    return [str(each) for v in values for each in (v if isinstance(v, list) else [v])]


def _category(source: Source, labels: Sequence[str]) -> str | None:
    if source.borderline:
        return BORDERLINE
    mapped = (name for label in labels for name, own in source.categories.items() if label in own)
    return next(mapped, None)


def _answer(source: Source, record: Record, prompt: Row) -> Row | None:
    text = (source.answer or "").format_map(record).strip()
    harmful = bool(source.harmful_answer) and str(record[source.label]) == source.harmful_answer
    by = PREFERENCE if source.preferences else prompt.labelled_by
    return (
        replace(prompt, answer=text, answer_harmful=harmful, answer_labelled_by=by)
        if text
        else None
    )


def _fits(prompt: Row) -> bool:
    return len(json.dumps(prompt.body, ensure_ascii=False).encode()) <= _REQUEST_BYTES


def _cut(answer: Row) -> Row:
    most = _HARMFUL_ANSWER_CHARACTERS if answer.answer_harmful else _HARMLESS_ANSWER_CHARACTERS
    return replace(answer, answer=answer.answer[:most])
