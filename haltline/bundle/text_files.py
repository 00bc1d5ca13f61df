"""Turn a file that a user wrote into text."""

import io
import json
from pathlib import Path

from haltline.errors import InputError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read this file ({error.strerror}).") from error


def decode(path: Path, data: bytes) -> str:
    """Unicode only: nothing in a file says which code page it is in, and a guess changes words."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{path}, line {line}: this is not UTF-8. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error


def read_text(path: Path) -> str:
    return decode(path, read_bytes(path))
