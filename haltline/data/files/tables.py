"""Read a JSON, JSON Lines, CSV, TSV, text or Parquet file as rows."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from haltline.bundle.text_files import decode, read_bytes
from haltline.data.files.delimited import delimited_rows
from haltline.data.files.rows import TableRow, column_name, is_blank, make_row
from haltline.errors import InputError

_FORMATS = "save it as JSON Lines, JSON, CSV, TSV or Parquet"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_JSON_VALUE_START = re.compile(r"\S")
_JSON_OBJECT_START = re.compile(r"""[\s\[]*\{\s*["'}]|\s*\[\s*["\]]""")


def read_rows(path: Path, key_columns: Sequence[str]) -> list[TableRow]:
    """Read every row that is not blank. The header is the row that names one of `key_columns`.

    A .txt file may do without a header, and its lines then fill the first of them.
    """
    data = read_bytes(path)
    if data.startswith(_ARCHIVES):
        raise InputError(f"{path} is a workbook or an archive; {_FORMATS}.")
    suffix = path.suffix.lower()
    if data.startswith(b"PAR1") or suffix == ".parquet":
        placed: Iterable[tuple[str, Any]] = _parquet_rows(path, data)
    else:
        text = decode(path, data)
        is_json = suffix in (".json", ".jsonl", ".ndjson") or (
            suffix not in (".csv", ".tsv") and _JSON_OBJECT_START.match(text)
        )
        placed = (_json_rows if is_json else delimited_rows)(path, text, key_columns)
    rows = [make_row(f"{path}, {place}", fields) for place, fields in placed]
    rows = [row for row in rows if not all(map(is_blank, row.fields.values()))]
    if not rows:
        raise InputError(f"{path} has no rows. Add some, or leave the file out.")
    return rows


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
    if any(column_name(key) in key_columns for key in document):
        return document
    tables = [v for v in document.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    is_turns = any(
        {"from", "value"} <= v[0].keys() or {"role", "content"} <= v[0].keys() for v in tables
    )
    return tables[0] if len(tables) == 1 and not is_turns else document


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
