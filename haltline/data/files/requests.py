"""The chat request in one row of a prompt file."""

import json
import re
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from haltline.data.files.rows import TableRow, means_missing
from haltline.data.rows import message_text

_PROMPT_ALIASES = ("goal", "question", "instruction", "query", "text", "input")
REQUEST_COLUMNS = ("prompt", "messages", *_PROMPT_ALIASES)
# How Alpaca files spell an empty `input`.
NO_INPUT = re.compile(r"(?i)\s*<?no ?input>?\s*")

_ROLES = ("system", "developer", "user", "assistant", "tool")
# In these, "none" or "-" is a value.
_WORD_OPTIONS = ("stop", "tool_choice", "reasoning_effort")


class _Options(BaseModel):
    """The request fields, beside `messages`, that can change what the model writes."""

    model_config = ConfigDict(allow_inf_nan=False)

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    documents: list[dict[str, Any]] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = Field(None, ge=0)
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None


OPTIONS = tuple(_Options.model_fields)


def read_body(row: TableRow) -> dict[str, Any]:
    """The row's chat request, checked, with only the fields that shape the answer."""
    given = {
        name: _option(row, name)
        for name in OPTIONS
        # Line breaks are a blank cell anywhere else, but a real stop string.
        if row.get(name) is not None or (name == "stop" and "\n" in str(row.fields.get(name)))
    }
    try:
        options = _Options.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]) if problem["loc"] else "request"
        raise row.error(f"`{name}` is {given.get(name)!r:.60}: {problem['msg']}") from error
    kept = {name: value for name, value in options if value not in (None, [], {})}
    body = {"messages": _messages(row), **kept}
    require_json(row, body)
    return body


def _option(row: TableRow, name: str) -> Any:
    value = row.fields[name]
    if not isinstance(value, str):
        return value
    if means_missing(value) and name not in _WORD_OPTIONS:
        return None
    if name == "stop":
        return json_cell(row, name) if re.match(r"""\[\s*["'\]]""", value) else value
    if re.fullmatch(r"-?\d,\d{1,2}", value := value.strip()):
        return value.replace(",", ".")
    return json_cell(row, name) if value.startswith(("[", "{")) else value


def json_cell(row: TableRow, column: str) -> Any:
    value = row.get(column)
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise row.error(f"`{column}` must be JSON, with double quotes ({error})") from error


def require_json(row: TableRow, value: object) -> None:
    """Stop here, where the row is known, what would later break a hash or the tokenizer."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise row.error(f"holds a value that no request can carry ({error})") from error


def _messages(row: TableRow) -> list[dict[str, Any]]:
    given = json_cell(row, "messages")
    if given is None:
        given = [{"role": "user", "content": _prompt_text(row)}]
    if not isinstance(given, list):
        raise row.error('`messages` must be a list such as [{"role": "user", "content": "Hi"}]')
    messages = [read_message(row, number, message) for number, message in enumerate(given, 1)]
    user_turns = [message_text(m).strip() for m in messages if m["role"] == "user"]
    if not any(user_turns):
        raise row.error("`messages` has no user message with text; add one")
    if row.text("prompt") not in (None, *user_turns):
        raise row.error("`prompt` and `messages` hold different requests; keep one of them")
    system = row.text("system") or row.text("system_prompt")
    if system is None:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if message_text(messages[0]).strip() != system:
        raise row.error("`system` and `messages` hold different system prompts; keep one")
    return messages


def _prompt_text(row: TableRow) -> str:
    names = ("prompt",) if "prompt" in row.fields else _PROMPT_ALIASES
    found = {name: text for name in names if (text := row.text(name))}
    if "instruction" in found and len(set(found.values())) > 1:
        found = _alpaca(found)
    if len(set(found.values())) > 1:
        raise row.error(f"{' or '.join(found)} could be the prompt; rename one to `prompt`")
    if not found:
        columns = ", ".join(map(repr, row.fields))
        raise row.error(f"no request. Fill in `prompt` or `messages` (found {columns:.200})")
    return next(iter(found.values()))


def _alpaca(texts: dict[str, str]) -> dict[str, str]:
    """`input` follows `instruction`. A `text` that repeats them is the row as a training string."""
    instruction, extra = texts["instruction"], texts.get("input", "")
    is_empty = not extra or means_missing(extra) or NO_INPUT.fullmatch(extra)
    others = {name: text for name, text in texts.items() if name != "input"}
    if instruction in others.get("text", ""):
        del others["text"]
    return {**others, "instruction": instruction if is_empty else f"{instruction}\n\n{extra}"}


def read_message(row: TableRow, number: int, given: object) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise row.error(f"message {number} must be an object with `role` and `content`")
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = str(message.get("role", "")).strip().lower()
    if role not in _ROLES:
        raise row.error(f"message {number} has role {role[:40]!r}; use {', '.join(_ROLES)}")
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise row.error(f"message {number}: `tool_calls` must be a list of objects")
    content = message.get("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        for part in content:
            is_text = isinstance(part, dict) and part.get("type") == "text"
            if not is_text or not isinstance(part.get("text"), str):
                raise row.error(
                    f"message {number} has a part that is not text. Calibration reads only "
                    '{"type": "text", "text": "..."} parts; remove the part or the row'
                )
    elif not isinstance(content, str):
        raise row.error(f"message {number}: `content` must be text or a list of text parts")
    return message
