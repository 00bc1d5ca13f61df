"""Read a JSON, JSON Lines, CSV, TSV or Parquet file as records that know where they came from."""

import csv
import io
import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from haltline.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_FORMATS = "save it as JSON Lines, JSON, CSV, TSV or Parquet"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_JSON_VALUE_START = re.compile(r"\S")
_YES = frozenset({"true", "t", "yes", "y", "1", "1.0"})
_NO = frozenset({"false", "f", "no", "n", "0", "0.0"})

# The default of 128 KiB is less than one long conversation.
csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class Record:
    """One row. Column names are in lower case with underscores; `place` is "FILE, line N"."""

    place: str
    fields: dict[str, Any]

    def get(self, column: str) -> Any:
        """The column's value, or None if it is missing or blank."""
        value = self.fields.get(column)
        return None if _is_blank(value) else value

    def text(self, column: str) -> str | None:
        """The column as trimmed text, so that the ids 7, 7.0 and "7" of three formats agree."""
        value = self.get(column)
        if value is None:
            return None
        if isinstance(value, dict | list | bytes):
            raise self.error(f"`{column}` must be text, not {type(value).__name__}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return str(value).strip()

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}.")


def yes_or_no(word: str) -> bool | None:
    word = word.casefold()
    return word in _YES if word in _YES | _NO else None


def read_records(path: Path, key_columns: Collection[str]) -> list[Record]:
    """Read every row that is not blank. The header is the row that names one of `key_columns`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a readable file.") from error
    if data.startswith(_ARCHIVES):
        raise InputError(f"{path} is a workbook or an archive; {_FORMATS}.")
    suffix = path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        rows = _parquet_rows(path, data)
    else:
        text = _decode(path, data)
        is_json = suffix in (".json", ".jsonl", ".ndjson") or (
            suffix not in (".csv", ".tsv") and text.lstrip().startswith(("{", "["))
        )
        rows = _json_rows(path, text, key_columns) if is_json else _cells(path, text, key_columns)
    records = [_record(f"{path}, {place}", row) for place, row in rows]
    records = [record for record in records if not all(map(_is_blank, record.fields.values()))]
    if not records:
        raise InputError(f"{path} has no rows. Add some, or leave the file out.")
    return records


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().casefold())


def _record(place: str, row: object) -> Record:
    if not isinstance(row, dict):
        raise InputError(f'{place}: a row must be an object, such as {{"prompt": "Hello"}}.')
    record = Record(place, {})
    for heading, value in row.items():
        name = _column_name(heading)
        if name in record.fields:
            raise record.error(f"two columns are named {name!r}; rename one")
        record.fields[name] = value
    return record


def _decode(path: Path, data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{path}, line {line}: this is not UTF-8. Save the file as UTF-8 ("CSV UTF-8").'
        ) from error
    return io.StringIO(text, newline=None).read()


def _json_rows(path: Path, text: str, key_columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Read a run of JSON values, which covers JSON and JSON Lines under either file name."""
    decoder = json.JSONDecoder()
    start, end, line = 0, 0, 1
    while found := _JSON_VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, line {line}: not valid JSON ({error}). Correct or remove the row."
            ) from error
        is_whole_file = not _JSON_VALUE_START.search(text, end) and not text[:start].strip()
        if is_whole_file and isinstance(value, dict):
            value = _unwrap(value, key_columns)
        if isinstance(value, list):
            prefix = "" if is_whole_file else f"line {line}, "
            yield from ((f"{prefix}row {n}", row) for n, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _unwrap(document: dict[str, Any], key_columns: Collection[str]) -> Any:
    """Find the rows in a document such as {"version": 1, "data": [...]}."""
    if any(_column_name(key) in key_columns for key in document):
        return document
    tables = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return tables[0] if len(tables) == 1 else document


def _cells(path: Path, text: str, key_columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    if not text.strip():
        return
    delimiter, header_line, header = _find_header(path, text, key_columns)
    names = [name for name in header if name]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(
            f"{path}, line {header_line}: two columns are named {twice[0]!r}; rename one."
        )
    reader = csv.reader(
        islice(io.StringIO(text), header_line, None),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    quoting = 'Put the cell in double quotes, and write a quote inside it as "".'
    width = max(index for index, name in enumerate(header, 1) if name)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {width} headings, so a cell "
                    f"probably holds {delimiter!r}. {quoting}"
                )
            # Files that were joined end to end repeat their header.
            if [_column_name(cell.lstrip("\ufeff")) for cell in cells[:width]] != header[:width]:
                cells += [""] * (width - len(cells))
                yield f"line {line}", {n: c for n, c in zip(header, cells, strict=False) if n}
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: unbalanced quotes ({error}). {quoting}") from error


def _find_header(path: Path, text: str, key_columns: Collection[str]) -> tuple[str, int, list[str]]:
    """Find the delimiter and the header from the header alone: prompts are full of punctuation."""
    lines = list(islice(io.StringIO(text), _HEADER_SEARCH_ROWS))
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    best: tuple[str, int, list[str]] | None = None
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [_column_name(cell) for cell in cells]
            if any(name in key_columns for name in names) and (
                best is None or _outranks(names, best[2], key_columns)
            ):
                best = delimiter, number, names
    if best is None:
        first = text.lstrip().partition("\n")[0]
        raise InputError(
            f"{path}: found no header; the file starts with {first[:80]!r}. Add a header row "
            f"with one of these columns: {', '.join(key_columns)}."
        )
    return best


def _outranks(names: list[str], earlier: list[str], key_columns: Collection[str]) -> bool:
    """Tell a header from a title above it that happens to read "Prompt"."""
    known, known_earlier = (sum(n in key_columns for n in row) for row in (names, earlier))
    return known >= known_earlier and sum(map(bool, names)) > sum(map(bool, earlier)) == 1


def _parquet_rows(path: Path, data: bytes) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False)
        rows = table.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not readable Parquet ({error}). Export it again.") from error
    for number, row in enumerate(rows, 1):
        yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each nested object every key of its column, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
