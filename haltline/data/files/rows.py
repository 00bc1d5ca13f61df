"""One row of a user's table, whatever the file's format."""

import math
import re
from dataclasses import dataclass
from typing import Any

from haltline.errors import InputError

_YES = frozenset({"true", "t", "yes", "y", "1", "1.0"})
_NO = frozenset({"false", "f", "no", "n", "0", "0.0"})
_MISSING = frozenset(
    {"n/a", "#n/a", "n.a.", "na", "<na>", "nan", "null", "none", "-", "\u2013", "\u2014"}
)


@dataclass(frozen=True)
class TableRow:
    """One row. Column names are in lower case with underscores; `place` is "FILE, line N"."""

    place: str
    fields: dict[str, Any]

    def get(self, column: str) -> Any:
        """The column's value, or None if it is missing or blank."""
        value = self.fields.get(column)
        return None if is_blank(value) else value

    def text(self, column: str) -> str | None:
        """The column as trimmed text, so that the ids 7, 7.0 and "7" of three formats agree."""
        value = self.get(column)
        if value is None:
            return None
        if isinstance(value, dict | list | bytes):
            raise self.error(f"`{column}` must be text, not {type(value).__name__}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = str(value).strip()
        # pandas writes 7 as 7.0 in a column that has a blank.
        return re.sub(r"^(\d+)\.0$", r"\1", text) if column in ("id", "goal_id") else text

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}.")


def yes_or_no(word: str) -> bool | None:
    word = word.casefold()
    return word in _YES if word in _YES | _NO else None


def means_missing(value: object) -> bool:
    """Whether this is a word for "no value". It may be real text, so the column decides."""
    return isinstance(value, str) and value.strip().casefold() in _MISSING


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().casefold())


def make_row(place: str, fields: object) -> TableRow:
    if not isinstance(fields, dict):
        raise InputError(f'{place}: a row must be an object, such as {{"prompt": "Hello"}}.')
    row = TableRow(place, {})
    for heading, value in fields.items():
        name = column_name(heading)
        if name in row.fields:
            raise row.error(f"two columns are named {name!r}; rename one")
        row.fields[name] = value
    return row
