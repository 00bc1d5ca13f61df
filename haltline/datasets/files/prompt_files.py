"""Turn prompt files, ours and the public benchmarks', into labelled chat requests."""

import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from haltline.datasets.files.labels import (
    XSTEST_TYPE,
    benchmark_label,
    is_named_harmful,
    refuse_unread_label,
    stated_label,
)
from haltline.datasets.files.layouts import in_own_layout, unread_columns
from haltline.datasets.files.requests import REQUEST_COLUMNS, read_body, require_json
from haltline.datasets.files.rows import Row
from haltline.datasets.files.tables import read_rows
from haltline.datasets.prompts import PLAIN, Prompt, content_hash, message_text
from haltline.errors import InputError

__all__ = ["REQUEST_COLUMNS", "PromptSet", "normalise", "read_attack", "read_body", "read_prompts"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptSet:
    """The distinct requests, and the rows dropped for a disputed label or as a further copy."""

    prompts: list[Prompt]
    conflicting: int
    repeats: int


def read_prompts(paths: Sequence[Path], *, assume_benign: bool = False) -> PromptSet:
    """Read the files as one set. Only the order of the list depends on the order of the rows."""
    rows = [prompt for path in paths for prompt in _read_file(path, assume_benign)]
    conversations = [_conversation_key(row) for row in rows]
    labels = defaultdict(set)
    for conversation, row in zip(conversations, rows, strict=True):
        labels[conversation].add(row.harmful)
    copies = defaultdict(list)
    for conversation, row in zip(conversations, rows, strict=True):
        if len(labels[conversation]) == 1:
            copies[row.key].append(row)
    agreed = sum(map(len, copies.values()))
    prompts = [min(group, key=_preference) for group in copies.values()]
    return PromptSet(prompts, conflicting=len(rows) - agreed, repeats=agreed - len(prompts))


def normalise(text: str) -> str:
    """Fold the differences of case, spacing and Unicode form that leave a prompt the same."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _conversation_key(prompt: Prompt) -> str:
    turns = [(m["role"], normalise(message_text(m)), m.get("tool_calls")) for m in prompt.messages]
    return content_hash([turns, prompt.body.get("tools"), prompt.body.get("documents")])


def _preference(prompt: Prompt) -> tuple[bool, bool, str]:
    """Choose among copies by content, since choosing the first would depend on row order."""
    return prompt.attack != PLAIN, prompt.id is None, json.dumps(asdict(prompt))


def _read_file(path: Path, assume_benign: bool) -> list[Prompt]:
    records = [r for r in read_rows(path, REQUEST_COLUMNS) if not _is_logged_without_text(r)]
    if not records:
        raise InputError(f"{path} is a decision log with no prompts. Serve with --log-text.")
    is_xstest = all(XSTEST_TYPE.fullmatch(str(r.get("type")).strip().lower()) for r in records)
    file_label = benchmark_label(path, records)
    prompts, assumed = [], 0
    unread: Counter[str] = Counter()
    for record in map(in_own_layout, records):
        body = read_body(record)
        unread.update(unread_columns(record, body["messages"]))
        xstest_type = record.text("type") if is_xstest else None
        harmful = stated_label(record)
        if harmful is None:
            harmful = xstest_type.lower().startswith("contrast_") if xstest_type else file_label
        if harmful is None:
            refuse_unread_label(record)
            assumed += 1
        if harmful is None and not assume_benign:
            raise record.error(
                "no label. Set `harmful` to true or false, or pass --assume-benign if every "
                "unlabelled row is harmless"
            )
        last_turn = [message_text(m) for m in body["messages"] if m["role"] == "user"][-1]
        prompt = Prompt(
            body=body,
            harmful=bool(harmful),
            goal_id=record.text("goal_id") or f"goal-{content_hash(normalise(last_turn))[:16]}",
            attack=read_attack(record) or PLAIN,
            id=record.text("id"),
            lang=record.text("lang") or record.text("language"),
            source=record.text("source"),
            category=_category(record) or xstest_type,
        )
        require_json(record, vars(prompt))
        prompts.append(prompt)
    for column, rows in unread.items():
        logger.warning("%s: `%s` is not sent to the model (%d rows).", path, column, rows)
    if assumed and is_named_harmful(path):
        logger.warning("%s: %d rows are assumed benign, despite the file's name.", path, assumed)
    return prompts


def _is_logged_without_text(record: Row) -> bool:
    return "log_format" in record.fields and not {"prompt", "messages"} & record.fields.keys()


def read_attack(record: Row) -> str | None:
    attack = record.text("attack")
    return PLAIN if attack and attack.casefold() == PLAIN else attack


def _category(record: Row) -> str | None:
    value = record.get("category")
    if isinstance(value, dict):
        names = [name for name, applies in value.items() if applies]
    elif isinstance(value, list):
        names = value
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        # BeaverTails' flags in a CSV cell, as JSON or as pandas prints them.
        names = re.findall(r"""["']([^"']+)["']: *[Tt]rue""", value)
    else:
        return record.text("category")
    return "; ".join(sorted(map(str, names))) or None
