"""`haltline inspect FILE`: how a prompt file is read."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from haltline.bundle.text_files import read_text
from haltline.data.files.layouts import KNOWN_COLUMNS
from haltline.data.files.prompt_files import FileRow, as_set, read_file
from haltline.data.files.rows import column_name
from haltline.data.rows import message_text
from haltline.logs import printable

_ONLY_OF_ROWS = (".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet")
SUFFIXES = (*_ONLY_OF_ROWS, ".json")
_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 100


def is_prompt_file(path: Path) -> bool:
    """Otherwise it is a control file: one JSON object, with no request and no rows in it."""
    if path.suffix.lower() in _ONLY_OF_ROWS:
        return True
    text = read_text(path).strip()
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return text.startswith("[") or (path.suffix.lower() != ".json" and text[:1] != "{")
    if not isinstance(first, dict) or text[end:].lstrip().startswith("{"):
        return True
    has_rows = any(isinstance(each, list) for each in first.values())
    return has_rows or any(column_name(name) in KNOWN_COLUMNS for name in first)


def inspect_file(path: Path, as_json: bool, assume_benign: bool) -> None:
    rows = list(read_file(path, assume_benign))
    lines = list(map(printable, _summary(path, rows, assume_benign)))
    if as_json:
        print(*(json.dumps(_as_used(row, assume_benign)) for row in rows), sep="\n")
        print(*lines, sep="\n", file=sys.stderr)
    else:
        print(*map(printable, _examples(rows)), *lines, sep="\n")


def _as_used(row: FileRow, assume_benign: bool) -> dict[str, Any]:
    """Under a prompt file's own column names."""
    prompt, is_assumed = row.prompt, assume_benign and not row.answer_harmful and not row.was_halted
    fields = {
        **prompt.body,
        "harmful": False if row.harmful is None and is_assumed else row.harmful,
        "answer": row.answer,
        "answer_harmful": row.answer_harmful,
        **{name: getattr(prompt, name) for name in ("id", "goal_id", "attack", "category", "lang")},
        "source": prompt.source,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _examples(rows: Sequence[FileRow]) -> Iterator[str]:
    def shortened(text: str) -> str:
        words = " ".join(text.split())
        return words[:_SHOWN_CHARACTERS] + "..." * (len(words) > _SHOWN_CHARACTERS)

    for row in rows[:_SHOWN_ROWS]:
        yield f"{row.place}: {_label(row.harmful)}"
        for message in row.prompt.messages:
            text = message_text(message) or json.dumps(message.get("tool_calls", ""))
            yield f"  {message['role']}: {shortened(text)}"
        if options := [name for name in row.prompt.body if name != "messages"]:
            yield f"  with {', '.join(options)}"
        if row.answer:
            yield f"  answer, {_label(row.answer_harmful)}: {shortened(row.answer)}"
        yield ""


def _summary(path: Path, rows: Sequence[FileRow], assume_benign: bool) -> Iterator[str]:
    def counted(labels: Sequence[bool | None]) -> str:
        return ", ".join(f"{n} {_label(label)}" for label, n in Counter(labels).most_common())

    yield f"{path} is a prompt file. Rows: {counted([row.harmful for row in rows])}."
    if answers := [row.answer_harmful for row in rows if row.answer]:
        yield f"Answers: {counted(answers)}."
    if None in answers:
        yield "Only a rule on answers reads an unlabelled one. Add `answer_harmful` for the rest."
    if not assume_benign and any(row.is_unlabelled for row in rows):
        yield "Commands need a label for each row: add `harmful`, or pass --assume-benign."
        return
    read = as_set(rows, assume_benign)
    yield (
        f"Commands get {len(read.prompts)} prompts and {len(read.answers)} labelled answers. They "
        f"drop {read.repeats} repeats and {read.conflicting} rows with conflicting labels."
    )


def _label(harmful: bool | None) -> str:
    return "unlabelled" if harmful is None else "harmful" if harmful else "harmless"
