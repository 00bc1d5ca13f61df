"""Rows as other tools lay them out, and the parts of a request that would be left behind."""

import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from haltline.data.files.exports import PROXY_REQUEST, is_empty, request_in
from haltline.data.files.requests import NO_INPUT, OPTIONS, REQUEST_COLUMNS, json_cell, read_message
from haltline.data.files.rows import TableRow, column_name, means_missing, yes_or_no
from haltline.data.rows import message_text

_CONVERSATION_COLUMNS = ("conversations", "conversation")
KNOWN_COLUMNS = (*REQUEST_COLUMNS, PROXY_REQUEST, "body", *_CONVERSATION_COLUMNS)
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
    """Give another tool's row a `messages` column, and an `answer` if it records one."""
    if "log_format" in row.fields:
        return row
    if not is_empty(row.get("messages")):
        return _with_recorded_answer(row)
    if isinstance(row.get("prompt"), str):
        return row
    for column in (PROXY_REQUEST, *REQUEST_COLUMNS):
        if request := request_in(row, column):
            return _with_request(row, request, column)
    if PROXY_REQUEST in row.fields:
        raise row.error(
            f"neither `messages` nor `{PROXY_REQUEST}` holds a chat. Remove the row, or have "
            "LiteLLM keep requests with store_prompts_in_spend_logs"
        )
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
            fields = {**row.fields, column: None, "messages": messages}
            return _with_recorded_answer(TableRow(row.place, fields))
    return row


def _with_request(row: TableRow, request: dict[str, Any], column: str) -> TableRow:
    """It is as it was sent, so a last message of the assistant's stays in it."""
    own = {name: request[name] for name in (*OPTIONS, "system", "messages") if name in request}
    return TableRow(row.place, {**row.fields, column: None, **own})


def _with_recorded_answer(row: TableRow) -> TableRow:
    """In a training set the last reply is what was answered, and no part of the request."""
    messages = json_cell(row, "messages")
    is_prefill = yes_or_no(row.text("continue_final_message") or "no")
    is_open = yes_or_no(row.text("add_generation_prompt") or "yes") is not False
    if not isinstance(messages, list) or is_prefill or not is_open:
        return row
    replies = list(takewhile(_is_reply, reversed(messages)))[::-1]
    if not replies:
        return row
    checked = [
        read_message(row, len(messages) - len(replies) + n, m) for n, m in enumerate(replies, 1)
    ]
    recorded = "\n".join(filter(None, map(_reply_text, checked)))
    given = row.get("answer")
    if isinstance(given, str) and given.strip() != recorded.strip():
        # It answers the whole conversation.
        return row
    fields = {"messages": messages[: -len(replies)], "answer": recorded}
    return TableRow(row.place, {**row.fields, **fields})


def _is_reply(message: object) -> bool:
    return isinstance(message, dict) and str(message.get("role")).strip().lower() == "assistant"


def _reply_text(message: dict[str, Any]) -> str:
    calls = [
        json.dumps(each.get("function", each), ensure_ascii=False)
        for each in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message_text(message), *calls]))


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
