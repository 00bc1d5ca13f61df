"""The rows of a CSV, TSV or text file."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from haltline.data.files.rows import column_name, yes_or_no
from haltline.errors import InputError

logger = logging.getLogger(__name__)

# Where a row is, as "line N", and its cells by heading.
_Placed = tuple[str, dict[str, str]]

_HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
# In prose a space follows the punctuation.
_CELL_BREAK = f"[{_DELIMITERS}](?=\\S)"
_MARKDOWN_FENCE = re.compile(r"(?s)```\w*(\n.*\n)```\s*")
_QUOTING = 'Put the cell in double quotes, and write a quote inside it as "".'

# The default of 128 KiB is less than one long conversation.
csv.field_size_limit(2**31 - 1)


def delimited_rows(path: Path, text: str, key_columns: Sequence[str]) -> list[_Placed]:
    if fenced := _MARKDOWN_FENCE.fullmatch(text):
        text = fenced[1]
    lines, suffix = list(io.StringIO(text)), path.suffix.lower()
    found = _find_header(lines, key_columns, plain_text=suffix == ".txt")
    if found is None:
        if not text.strip() or (suffix == ".txt" and not _is_table(lines)):
            return [(f"line {n}", {key_columns[0]: line}) for n, line in enumerate(lines, 1)]
        raise InputError(
            f"{path}: found no header; the file starts with {text.strip().splitlines()[0][:80]!r}. "
            f"Add a header row with one of these columns: {', '.join(key_columns)}."
        )
    start, delimiter = found
    if any(line.strip() for line in lines[:start]):
        logger.warning(
            "%s: line %d is the header; the lines above it are ignored.", path, start + 1
        )
    try:
        return list(_rows(path, lines, start, delimiter or ("\t" if suffix == ".tsv" else ",")))
    except InputError:
        if delimiter or suffix == ".tsv" or _is_table(lines[start + 1 :]):
            raise
        # Under a single heading, commas are part of the text.
        return list(_rows(path, lines, start, _NO_DELIMITER))


def _find_header(
    lines: list[str], key_columns: Sequence[str], plain_text: bool
) -> tuple[int, str | None] | None:
    """The header's index and delimiter. A lone heading may be a title, so the search goes on."""
    names = "|".join(key_columns)
    heading = re.compile(rf'(?i)(^|[{_DELIMITERS}])\s*"?\s*({names})[\s"]*([{_DELIMITERS}]|$)')
    lone = None
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for match in heading.finditer(line.strip()):
            delimiter = None
            # Only the known heading and its edges: prompts and titles are full of punctuation.
            with suppress(csv.Error):
                delimiter = csv.Sniffer().sniff("".join(match.groups()), _DELIMITERS).delimiter
            header = _headings(line, delimiter or ",")
            if not set(header) & set(key_columns):
                continue
            if sum(map(bool, header)) == 1:
                lone = lone or (index, delimiter)
            elif not (plain_text or lone) or not _is_sentence(lines[index:], delimiter or ","):
                return index, delimiter
    return lone


def _headings(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [column_name(cell) for cell in cells]


def _is_sentence(lines: list[str], delimiter: str) -> bool:
    """Tell a prompt such as "Question, what is a tort?" from a header over rows."""
    below = [
        len(row) > 1
        for row in csv.reader(lines[1:], delimiter=delimiter, skipinitialspace=True)
        if row
    ]
    return f"{delimiter} " in lines[0] and 2 * sum(below) <= len(below)


def _is_table(lines: list[str]) -> bool:
    breaks = [set(re.findall(_CELL_BREAK, line)) for line in lines if line.strip()]
    return len(breaks) > 1 and bool(set.intersection(*breaks))


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[_Placed]:
    header = _headings(lines[start], delimiter)
    width = max(number for number, name in enumerate(header, 1) if name)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(
            f"{path}, line {start + 1}: two columns are named {twice[0]!r}; rename one."
        )
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    first = start + 2
    try:
        for cells in reader:
            last = start + 1 + reader.line_num
            if last > first and _are_two_rows(lines[first - 1], lines[last - 1], delimiter, width):
                raise InputError(
                    f"{path}, line {first}: a quote opens here and closes on line {last}, which "
                    f"looks like another row. {_QUOTING} If it is one cell, use JSON Lines."
                )
            if any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{path}, line {first}: {len(cells)} cells under {width} headings, so a cell "
                    f"probably holds {delimiter!r}. {_QUOTING}"
                )
            # Files that were joined end to end repeat their header.
            if [column_name(cell.lstrip("\ufeff")) for cell in cells[:width]] != header[:width]:
                cells += [""] * (width - len(cells))
                yield f"line {first}", {n: c for n, c in zip(header, cells, strict=False) if n}
            first = last + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {first}: unbalanced quotes. {_QUOTING}") from error


def _are_two_rows(first: str, last: str, delimiter: str, width: int) -> bool:
    """Two stray quotes make valid CSV of the rows between them, but each end is still a row."""
    for cell_break in (re.escape(delimiter), re.escape(delimiter) + "(?! )"):
        above, below = re.split(cell_break, first), re.split(cell_break, last)
        if len(above) == len(below) >= width > 1:
            alike = any(_kind(a) == _kind(b) != "" for a, b in zip(above, below, strict=True))
            # Inside a real cell, a tab mostly indents or follows a bullet.
            if alike or (
                delimiter == "\t" and all(re.search(r"\w", row[0]) for row in (above, below))
            ):
                return True
    return False


def _kind(cell: str) -> str:
    """What the labels, or the ids, of two rows have in common."""
    word = cell.strip().casefold()
    is_label = yes_or_no(word) is not None or word in ("safe", "unsafe", "benign", "harmful")
    return "label" if is_label and word.isalpha() else re.sub(r"\d+", "0", word)
