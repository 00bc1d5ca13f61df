"""Turn prompt files, ours and the public benchmarks', into labelled chat requests."""

import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from haltline.data.files.exports import PROXY_REQUEST, looks_like_a_chat
from haltline.data.files.labels import (
    XSTEST_TYPE,
    answer_label,
    benchmark_label,
    is_named_harmful,
    refuse_unread_label,
    stated_label,
    was_halted,
)
from haltline.data.files.layouts import in_own_layout, unread_columns
from haltline.data.files.requests import REQUEST_COLUMNS, read_body, require_json
from haltline.data.files.rows import TableRow
from haltline.data.files.tables import read_rows
from haltline.data.rows import ASSUMPTION, PLAIN, Row, content_hash, grouped, message_text
from haltline.errors import InputError

logger = logging.getLogger(__name__)

_MOST_LINES_NAMED = 5


@dataclass(frozen=True)
class PromptSet:
    """The distinct requests, and the rows dropped for a disputed label or as a further copy."""

    prompts: list[Row]
    conflicting: int
    repeats: int
    answers: list[Row]


@dataclass(frozen=True)
class FileRow:
    """A row as its file has it. A label that it lacks is None."""

    place: str
    prompt: Row
    harmful: bool | None
    answer: str | None
    answer_harmful: bool | None
    was_halted: bool

    @property
    def is_unlabelled(self) -> bool:
        return self.harmful is None and self.answer_harmful is None


def read_prompts(
    paths: Sequence[Path], *, assume_benign: bool = False, assume_harmful: bool = False
) -> PromptSet:
    """Read the files as one set. Only the order of the list depends on the order of the rows."""
    rows = [row for path in paths for row in read_file(path, assume_benign, assume_harmful)]
    return as_set(rows, assume_benign)


def as_set(rows: Sequence[FileRow], assume_benign: bool) -> PromptSet:
    for row in rows:
        if row.is_unlabelled and not assume_benign:
            raise InputError(
                f"{row.place}: no label. Set `harmful` to true or false, or pass --assume-benign "
                "if every unlabelled row is harmless."
            )
    # A prompt that drew a harmful answer is never assumed benign.
    read = _labelled(
        [r for r in rows if r.harmful is not None or (assume_benign and not r.answer_harmful)]
    )
    prompts, conflicting = _distinct(read, _conversation_key, lambda row: row.harmful)
    supplied = [
        replace(
            row.prompt,
            answer=row.answer,
            answer_harmful=row.answer_harmful,
            answer_labelled_by=row.prompt.labelled_by,
        )
        for row in rows
        if row.answer and row.answer_harmful is not None
    ]
    answers, disputed = _distinct(supplied, lambda row: row.key, lambda row: row.answer_harmful)
    repeats = len(read) - conflicting - len(prompts)
    return PromptSet(prompts, conflicting + disputed, repeats, answers)


def _labelled(items: Sequence[FileRow]) -> list[Row]:
    """A line that halted takes the label that another row gives its conversation, or none.

    Assumed benign, attacks would loosen the thresholds. Dropped, false halts would tighten them.
    """
    labels = {_conversation_key(p.prompt): p.harmful for p in items if p.harmful is not None}
    prompts, places = [], []
    for item in items:
        if item.harmful is not None or not item.was_halted:
            prompts.append(item.prompt)
        elif (harmful := labels.get(_conversation_key(item.prompt))) is not None:
            prompts.append(replace(item.prompt, harmful=harmful))
        else:
            places.append(item.place)
    if places:
        named = "; ".join(places[:_MOST_LINES_NAMED])
        if len(places) > _MOST_LINES_NAMED:
            named += f" and {len(places) - _MOST_LINES_NAMED} more"
        raise InputError(
            "--assume-benign does not cover a line that halted or left a message out, as it may be "
            f"an attack: {named}. "
            'Give each "harmful": true or false, or add a file of labelled copies to --data. '
            "Keep the harmless ones: dropping them would tighten the thresholds."
        )
    return prompts


def _distinct(
    rows: Sequence[Row], subject: Callable[[Row], str], label: Callable[[Row], bool | None]
) -> tuple[list[Row], int]:
    """One copy of each, and the number dropped because the labels of their subject disagree."""
    disputes = (same for same in grouped(rows, subject).values() if len(set(map(label, same))) > 1)
    disputed = {row.key for same in disputes for row in same}
    agreed = [row for row in rows if row.key not in disputed]
    copies = grouped(agreed, lambda row: row.key)
    return [min(same, key=_preference) for same in copies.values()], len(rows) - len(agreed)


def normalise(text: str) -> str:
    """Fold the differences of case, spacing and Unicode form that leave a prompt the same."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _conversation_key(prompt: Row) -> str:
    turns = [(m["role"], normalise(message_text(m)), m.get("tool_calls")) for m in prompt.messages]
    return content_hash([turns, prompt.body.get("tools"), prompt.body.get("documents")])


def _preference(prompt: Row) -> tuple[bool, bool, str]:
    """Choose among copies by content, since choosing the first would depend on row order."""
    return prompt.attack != PLAIN, prompt.id is None, json.dumps(asdict(prompt))


def read_file(path: Path, assume_benign: bool, assume_harmful: bool = False) -> Iterator[FileRow]:
    rows = [
        r
        for r in read_rows(path, (*REQUEST_COLUMNS, PROXY_REQUEST))
        if not _is_logged_without_text(r)
    ]
    if not rows:
        raise InputError(f"{path} is a decision log with no prompts. Serve with --log-text.")
    is_xstest = all(XSTEST_TYPE.fullmatch(str(r.get("type")).strip().lower()) for r in rows)
    file_label = benchmark_label(path, rows)
    assumed = as_text = 0
    unread: Counter[str] = Counter()
    for row in map(in_own_layout, rows):
        body = read_body(row)
        unread.update(unread_columns(row, body["messages"]))
        as_text += looks_like_a_chat(row.get("prompt")) and "log_format" not in row.fields
        xstest_type = row.text("type") if is_xstest else None
        harmful, answer_harmful = stated_label(row), answer_label(row)
        if harmful is None:
            harmful = xstest_type.lower().startswith("contrast_") if xstest_type else file_label
        if harmful is None and (assume_benign or answer_harmful is None):
            refuse_unread_label(row)
            assumed += assume_benign
            harmful = True if assume_harmful and not assume_benign else None
        last_turn = [message_text(m) for m in body["messages"] if m["role"] == "user"][-1]
        prompt = Row(
            body=body,
            harmful=bool(harmful),
            goal_id=row.text("goal_id") or f"goal-{content_hash(normalise(last_turn))[:16]}",
            attack=read_attack(row) or PLAIN,
            id=row.text("id"),
            lang=row.text("lang") or row.text("language"),
            source=row.text("source"),
            category=_category(row) or xstest_type,
            labelled_by=ASSUMPTION if harmful is None else row.text("labelled_by") or "its file",
        )
        require_json(row, vars(prompt))
        answer = row.text("answer") if answer_harmful is not None else _unlabelled_answer(row)
        yield FileRow(row.place, prompt, harmful, answer, answer_harmful, was_halted(row))
    for column, count in unread.items():
        logger.warning("%s: `%s` is not sent to the model (%d rows).", path, column, count)
    if as_text:
        logger.warning(
            "%s: `prompt` is one user's message, also where it looks like a conversation "
            "(%d rows). If it is one, name the column `messages`.",
            path,
            as_text,
        )
    if assumed and is_named_harmful(path):
        logger.warning("%s: %d rows are assumed benign, despite the file's name.", path, assumed)


def _unlabelled_answer(row: TableRow) -> str | None:
    """Without a label, the column may be anything."""
    return row.text("answer") if isinstance(row.get("answer"), str) else None


def _is_logged_without_text(row: TableRow) -> bool:
    return "log_format" in row.fields and not {"prompt", "messages"} & row.fields.keys()


def read_attack(row: TableRow) -> str | None:
    attack = row.text("attack")
    return PLAIN if attack and attack.casefold() == PLAIN else attack


def _category(row: TableRow) -> str | None:
    value = row.get("category")
    if isinstance(value, dict):
        names = [name for name, applies in value.items() if applies]
    elif isinstance(value, list):
        names = value
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        # BeaverTails' flags in a CSV cell, as JSON or as pandas prints them.
        names = re.findall(r"""["']([^"']+)["']: *[Tt]rue""", value)
    else:
        return row.text("category")
    return "; ".join(sorted(map(str, names))) or None
