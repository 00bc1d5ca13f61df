"""Read a request's body within limits, before vLLM spends anything on it."""

import asyncio
import hashlib
import json
import re
from typing import Any

from starlette.requests import Request
from starlette.types import Scope

from haltline.server.limits import Limits
from haltline.server.media import message_parts
from haltline.server.refusal import RefusalError

# Larger bodies are checked off the event loop.
_INLINE_BYTES = 1 << 16
# An id goes into every engine step, stream event and log line of its request.
ID_CHARACTERS = 256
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
        return await asyncio.to_thread(_admitted, content, limits)
    return _admitted(content, limits)


def shorten_id_header(scope: Scope) -> None:
    scope["headers"] = [
        (name, short_id(value.decode("latin-1")).encode("latin-1"))
        if name == b"x-request-id"
        else (name, value)
        for name, value in scope["headers"]
    ]


def count_choices(path: str, body: dict[str, Any], capacity: int | None) -> int:
    """The places that a request takes in the queue: its prompts times n."""
    if path in ("/v1/responses", "/v1/messages"):
        return 1
    prompts, field = 1, "messages" if path.endswith("/batch") else "prompt"
    if field == "messages" or path == "/v1/completions" or "messages" not in body:
        prompts = _count_prompts(body.get(field))
    n = int(_choices_each(body))
    # A 503 would ask the client to try again, and this can never fit.
    if prompts > 1 and capacity is not None and prompts * n > capacity:
        raise RefusalError(
            400,
            f"{prompts} prompts times n of {n} is over this server's limit of {capacity} choices. "
            "Send fewer at once.",
            field,
        )
    return prompts * n


def short_id(chosen: str) -> str:
    """The digest keeps different ids apart."""
    if len(chosen) <= ID_CHARACTERS:
        return chosen
    digest = hashlib.sha256(chosen.encode()).hexdigest()[:16]
    return f"{chosen[: ID_CHARACTERS - len(digest) - 1]}-{digest}"


def _admitted(content: bytes, limits: Limits) -> tuple[bytes, dict[str, Any]]:
    too_deep = RefusalError(
        400, f"The request is nested deeper than the limit of {limits.nesting}."
    )
    try:
        body = json.loads(content)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        return content, {}
    if not isinstance(body, dict):
        return content, {}
    _check_counts(body, limits)
    if _is_deeper(body, limits.nesting):
        raise too_deep
    if _MAYBE_SURROGATE.search(content):
        _check_text(body)
    chosen = body.get("request_id")
    if isinstance(chosen, str) and len(chosen) > ID_CHARACTERS:
        body["request_id"] = short_id(chosen)
        content = json.dumps(body).encode()
    return content, body


def _check_counts(body: dict[str, Any], limits: Limits) -> None:
    for field in ("messages", "input", "prompt", "tools", "structured_messages", "texts"):
        items = body.get(field)
        if not isinstance(items, list) or not items:
            continue
        if field == "prompt":
            count = _count_prompts(items)
        else:
            count = len(items) if len(items) > limits.messages else len(message_parts(items))
        if count > limits.messages:
            raise RefusalError(
                400, f"{field} has more than this server's limit of {limits.messages} items.", field
            )
    if _choices_each(body) > limits.choices:
        raise RefusalError(400, f"n is over this server's limit of {limits.choices}.", "n")


def _count_prompts(prompt: Any) -> int:
    """A list of numbers is one prompt's token ids."""
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int | float)
    return len(prompt) if is_batch else 1


def _choices_each(body: dict[str, Any]) -> float:
    """vLLM takes a number in a string too, and rejects whatever counts as 1 here and is not."""
    try:
        return max(1.0, float(body.get("n") or 1))
    except (TypeError, ValueError):
        return 1.0
    except OverflowError:
        return float("inf")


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
