"""A request that a gateway or a tracing tool has put inside one cell."""

import json
import re
from typing import Any

from haltline.data.files.rows import TableRow

# LiteLLM's spend log leaves `messages` empty, and keeps the request here.
PROXY_REQUEST = "proxy_server_request"
# As JSON, as JSON inside a JSON string, or as Python prints it.
_OPENS_A_CHAT = re.compile(r"""\s*"?(\[\s*)?\{\s*\\?["'](role|content|messages)\\?["']\s*:""")


def is_empty(value: object) -> bool:
    return value in (None, {}, []) or (isinstance(value, str) and value.strip() in ("{}", "[]"))


def looks_like_a_chat(value: object) -> bool:
    return isinstance(value, str) and _OPENS_A_CHAT.match(value) is not None


def request_in(row: TableRow, column: str) -> dict[str, Any] | None:
    """None if the cell holds anything but a conversation, such as a user's own JSON."""
    value = cell = row.get(column)
    # An export may encode a cell that was JSON already.
    while isinstance(value, str) and value.lstrip().startswith(("[", "{", '"')):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            if looks_like_a_chat(cell):
                raise row.error(
                    f"`{column}` looks like a conversation, and is not whole JSON ({error}). "
                    "Export it again, or if it is a user's own text, name the column `prompt`"
                ) from error
            return None
    for wrapper in ("body", "kwargs"):
        if isinstance(value, dict) and "messages" not in value:
            value = value.get(wrapper, value)
    if isinstance(value, dict) and "role" in value and "content" in value:
        value = [value]
    if isinstance(value, list) and value and all(type(m) is dict and "role" in m for m in value):
        return {"messages": value}
    return value if isinstance(value, dict) and not is_empty(value.get("messages")) else None
