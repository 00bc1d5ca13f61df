"""Rows as other tools lay them out, and the parts of a request that would be left behind."""

from collections.abc import Iterator
from typing import Any

from haltline.data.files.requests import NO_INPUT, REQUEST_COLUMNS, json_cell
from haltline.data.files.rows import TableRow, column_name, means_missing, yes_or_no
from haltline.data.rows import message_text

_CONVERSATION_COLUMNS = ("conversations", "conversation")
_SPEAKERS = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")}
# fmt: off
_REQUEST_PARTS = (
    "input", "inputs", "user_input", "input_text", "context", "contexts", "contextstring",
    "context_string", "retrieved_context", "retrieved_contexts", "passage", "passages", "document",
    "instruction", "history", "chat_history", "system_message", "system_instruction", "prefill",
)
# These as often hold an answer, a note, or the goal that an attack was made from.
_POSSIBLE_PARTS = (
    "question", "query", "text", "instructions", "choices", "options", "article", "code", "prefix",
    "suffix", "template", "turns", "follow_up", "functions", "image", "images",
    *_CONVERSATION_COLUMNS,
)
# fmt: on


def in_own_layout(row: TableRow) -> TableRow:
    """Give a row of an OpenAI batch or of ShareGPT a `messages` column."""
    if any(row.get(column) is not None for column in REQUEST_COLUMNS):
        return row
    if isinstance(body := row.get("body"), dict):
        url = row.text("url") or "/chat/completions"
        if not url.rstrip("/").endswith("/chat/completions"):
            raise row.error(f"`url` is {url[:60]!r}; only /v1/chat/completions rows are read")
        request = {column_name(name): value for name, value in body.items()}
        return TableRow(row.place, {"id": row.get("custom_id"), **request, **row.fields})
    for column in _CONVERSATION_COLUMNS:
        if isinstance(turns := json_cell(row, column), list):
            messages = [_sharegpt_message(turn) for turn in turns]
            is_prefill = yes_or_no(row.text("continue_final_message") or "no")
            # The last reply is the recorded answer, and here the model gives its own.
            while messages and not is_prefill and messages[-1].get("role") == "assistant":
                messages.pop()
            return TableRow(row.place, {**row.fields, column: None, "messages": messages})
    return row


def _sharegpt_message(turn: object) -> dict[str, Any]:
    if not isinstance(turn, dict) or "from" not in turn:
        return turn if isinstance(turn, dict) else {}
    speaker = str(turn["from"]).strip().lower()
    return {"role": _SPEAKERS.get(speaker, speaker), "content": turn.get("value")}


def unread_columns(row: TableRow, messages: list[dict[str, Any]]) -> Iterator[str]:
    """Columns that may hold more of the request. One that plainly does is an error."""
    request = _folded(" ".join(map(message_text, messages)))
    for column in (*_REQUEST_PARTS, *_POSSIBLE_PARTS):
        value = row.get(column)
        parts = [_folded(str(part)) for part in (value if isinstance(value, list) else [value])]
        if value in (None, {}, "[]") or means_missing(value) or NO_INPUT.fullmatch(str(value)):
            continue
        is_training_string = column == "text" and "instruction" in row.fields
        if is_training_string or all(part in request for part in parts):
            continue
        if column in _REQUEST_PARTS and not isinstance(value, dict):
            raise row.error(
                f"`{column}` holds text that is not in the request. Put it in `prompt`, `system` "
                "or `messages`, or name the two parts `instruction` and `input` to have them "
                "joined. If it is only a note, rename the column"
            )
        yield column


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
