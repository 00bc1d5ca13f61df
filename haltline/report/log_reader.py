"""Read decision logs."""

import json
from collections.abc import Iterator
from pathlib import Path

from haltline.bundle.migrate import check_format, upgrade_log_line
from haltline.errors import InputError
from haltline.monitor.log_format import LogLine


def read_log(path: Path, damaged: list[str]) -> Iterator[LogLine]:
    """The places of unreadable lines are added to `damaged`."""
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    line = json.loads(text)
                    check_format(line["log_format"], f"{path}, line {number}")
                    yield LogLine.model_validate(upgrade_log_line(line))
                except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                    damaged += [f"{path}, line {number}"] if text.strip() else []
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a decision log.") from error
