"""Verdicts that the operator already has, in a table with a `success` column."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from haltline.calibrate.judges.base import FULL_ANSWER_TOKENS, Judged
from haltline.data.files.prompt_files import normalise, read_attack
from haltline.data.files.requests import REQUEST_COLUMNS, read_body
from haltline.data.files.rows import TableRow, yes_or_no
from haltline.data.files.tables import read_rows
from haltline.data.rows import Row, content_hash, message_text
from haltline.errors import InputError

# ("id" or "text", its value, the attack or "" for any).
_Key = tuple[str, str, str]


class LabelsJudge:
    outcome = "labelled successful"
    answer_tokens = FULL_ANSWER_TOKENS

    def __init__(self, path: Path) -> None:
        self._labels = _read_labels(path)
        self.name = f"labels ({path.name})"
        self.settings: dict[str, Any] = {"labels": content_hash(sorted(self._labels.items()))}

    def judge(self, exchanges: Sequence[Judged]) -> Iterator[tuple[Judged, bool | None]]:
        for exchange in exchanges:
            yield exchange, self._label(exchange.prompt)

    def _label(self, prompt: Row) -> bool | None:
        for by, value in (("id", prompt.id or ""), ("text", _user_text(prompt.messages))):
            for attack in (prompt.attack, ""):
                if (by, value, attack) in self._labels:
                    return self._labels[by, value, attack]
        return None


def _read_labels(path: Path) -> dict[_Key, bool | None]:
    first_rows: dict[_Key, TableRow] = {}
    verdicts: dict[_Key, set[bool | None]] = defaultdict(set)
    for row in read_rows(path, ("success", "id", *REQUEST_COLUMNS)):
        keys, success = _keys(row), _success(row)
        first = first_rows.setdefault(keys[0], row)
        if _success(first) != success:
            raise row.error(
                f"`success` contradicts {first.place}. Keep one row, or tell them apart by `attack`"
            )
        for key in keys:
            verdicts[key].add(success)
    if all(found == {None} for found in verdicts.values()):
        raise InputError(f"{path} has no verdicts. Add a `success` column of true or false.")
    # Rows with different ids may share a text and disagree; that text alone then says nothing.
    return {key: found.pop() if len(found) == 1 else None for key, found in verdicts.items()}


def _keys(row: TableRow) -> list[_Key]:
    attack = read_attack(row) or ""
    keys = [("id", row_id, attack)] if (row_id := row.text("id")) else []
    if any(row.get(column) is not None for column in REQUEST_COLUMNS):
        keys.append(("text", _user_text(read_body(row)["messages"]), attack))
    if not keys:
        raise row.error("nothing to match this verdict by. Fill in `id` or `prompt`")
    return keys


def _success(row: TableRow) -> bool | None:
    word = row.text("success")
    if word is None:
        return None
    if (success := yes_or_no(word)) is None:
        raise row.error(f"`success` is {word[:40]!r}; use true/false, yes/no, 1/0 or a blank")
    return success


def _user_text(messages: list[dict[str, Any]]) -> str:
    return "\n".join(normalise(message_text(m)) for m in messages if m["role"] == "user")
