"""Find the parts of a request that are not text."""

import re
from typing import Any

from haltline.server.refusal import RefusalError

_UNREADABLE_PART = re.compile("image|audio|video|file|document|embeds")


def check_readable(body: dict[str, Any]) -> None:
    """Refused here, vLLM never fetches the media."""
    for field in ("messages", "input"):
        for part in message_parts(body.get(field)):
            kind = part.get("type", " ".join(part)) if isinstance(part, dict) else ""
            if isinstance(kind, str) and _UNREADABLE_PART.search(kind):
                raise RefusalError(
                    400,
                    f"The safety monitor reads text only, and cannot read {kind[:40]!r}.",
                    field,
                )


def message_parts(messages: object) -> list[object]:
    """Every message, and every part of its content, however they nest."""
    found: list[object] = []
    level = messages if isinstance(messages, list) else []
    while level:
        found += level
        contents = [item.get("content") if isinstance(item, dict) else item for item in level]
        level = [part for content in contents if isinstance(content, list) for part in content]
    return found
