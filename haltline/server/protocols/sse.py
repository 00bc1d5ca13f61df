"""Server-sent events as vLLM writes them. It hands over whole ones, so none is ever split."""

import json
from typing import Any

DATA = b"data: "
END = b"\n\n"


def split(chunk: bytes) -> list[bytes]:
    return [raw for raw in chunk.split(END) if raw]


def parse(raw: bytes) -> dict[str, Any] | None:
    """None for the closing [DONE]."""
    data = raw.partition(DATA)[2]
    return None if data.strip() == b"[DONE]" else dict(json.loads(data))


def named(chunk: bytes, prefix: bytes) -> list[dict[str, Any]]:
    """The events whose name starts with `prefix`."""
    if prefix not in chunk:
        return []
    found = (parse(raw) for raw in split(chunk) if raw.startswith(b"event: " + prefix))
    return [event for event in found if event]


def dump(value: dict[str, Any]) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def encode(event: dict[str, Any]) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return name + DATA + dump(event) + END
