"""Read decision logs of any format so far."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from haltline.errors import InputError
from haltline.monitor.log_format import LOG_FORMAT, LogLine


def read_log(path: Path, damaged: list[str]) -> Iterator[LogLine]:
    """The places of unreadable lines are added to `damaged`."""
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    yield LogLine.model_validate_json(text)
                except ValidationError:
                    if text.strip():
                        damaged.append(f"{path}, line {number}")
                        _refuse_newer_format(damaged[-1], text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a decision log.") from error


def _refuse_newer_format(place: str, text: bytes) -> None:
    try:
        version = json.loads(text)["log_format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return
    if isinstance(version, int) and version > LOG_FORMAT:
        raise InputError(
            f"{place} has format {version}, and this Haltline reads up to {LOG_FORMAT}. Upgrade it."
        )
