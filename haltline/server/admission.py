"""Read a request's body within limits, before vLLM spends anything on it."""

import asyncio
import json
import re
from typing import Any

from starlette.requests import Request

from haltline.server.limits import Limits
from haltline.server.media import message_parts
from haltline.server.refusal import RefusalError

# Larger bodies are checked off the event loop.
_INLINE_BYTES = 1 << 16
_MAYBE_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]|\x00")


async def read_body(request: Request, limits: Limits) -> tuple[bytes, dict[str, Any]]:
    """The bytes, and their JSON object. Anything else is left for its route to reject."""
    too_large = RefusalError(
        413, f"The request body is over this server's limit of {limits.body_bytes} bytes."
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.body_bytes:
        raise too_large
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > limits.body_bytes:
            raise too_large
    content = bytes(received)
    if len(content) > _INLINE_BYTES:
        return content, await asyncio.to_thread(parse_body, content, limits)
    return content, parse_body(content, limits)


def parse_body(content: bytes, limits: Limits) -> dict[str, Any]:
    too_deep = RefusalError(
        400, f"The request is nested deeper than the limit of {limits.nesting}."
    )
    try:
        body = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return {}
    if not isinstance(body, dict):
        return {}
    _check_counts(body, limits)
    if _is_deeper(body, limits.nesting):
        raise too_deep
    if _MAYBE_SURROGATE.search(content):
        _check_text(body)
    return body


def _check_counts(body: dict[str, Any], limits: Limits) -> None:
    for field in ("messages", "input", "prompt", "tools", "structured_messages", "texts"):
        items = body.get(field)
        if not isinstance(items, list) or not items:
            continue
        if field == "prompt":
            count = 1 if isinstance(items[0], int) else len(items)
        else:
            count = len(items) if len(items) > limits.messages else len(message_parts(items))
        if count > limits.messages:
            raise RefusalError(
                400, f"{field} has more than this server's limit of {limits.messages} items.", field
            )
    try:
        choices = float(body.get("n") or 1)
    except (TypeError, ValueError):
        return
    except OverflowError:
        choices = float("inf")
    if choices > limits.choices:
        raise RefusalError(400, f"n is over this server's limit of {limits.choices}.", "n")


def _is_deeper(body: dict[str, Any], limit: int) -> bool:
    level: list[Any] = [body]
    for _ in range(limit):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if child and type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


def _check_text(body: dict[str, Any]) -> None:
    for field, value in body.items():
        try:
            json.dumps([field, value], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise RefusalError(
                400, f"{field[:40]} holds a lone surrogate, which is not valid text.", field[:40]
            ) from None
