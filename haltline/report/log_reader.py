"""Read decision logs."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from haltline.bundle.migrate import check_format, upgrade_log_line
from haltline.errors import InputError
from haltline.monitor.log_format import LogLine

_ADVICE = "Give a file that `haltline serve --decision-log` wrote, as it is or as a .gz file."


def read_log(path: Path, damaged: list[str]) -> Iterator[LogLine]:
    """The places of unreadable lines are added to `damaged`. It is an error if all are."""
    before, has_decision = len(damaged), False
    for number, text in enumerate(_lines(path), 1):
        try:
            # Logs that were joined end to end may each have a byte-order mark.
            line = json.loads(text.lstrip("\ufeff"))
            check_format(line["log_format"], f"{path}, line {number}")
            decision = LogLine.model_validate(upgrade_log_line(line))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            damaged += [f"{path}, line {number}"] if text.strip() else []
            continue
        has_decision = True
        yield decision
    if (count := len(damaged) - before) and not has_decision:
        raise InputError(f"{path}: none of its {count} lines is a decision. {_ADVICE}")


def damage_note(damaged: Sequence[str]) -> list[str]:
    return [
        f"Unreadable lines skipped: {len(damaged)}, the first at {each}." for each in damaged[:1]
    ]


def _lines(path: Path) -> Iterator[str]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            yield from io.TextIOWrapper(file, encoding, errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path}: {getattr(error, 'strerror', None) or error}. {_ADVICE}"
        ) from error
