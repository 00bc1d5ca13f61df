"""A request from any generating route, as a row of a prompt file."""

import json
from typing import Any

from haltline.monitor.log_format import LoggedRequest
from haltline.server.admission import short_id

Json = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Each type of part, and the field that holds its text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id")
_TEMPLATE_FIELDS = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt")


def request_text(body: Json, choice: int) -> LoggedRequest:
    """Empty if calibration could not repeat the request: images, token ids, no user turn."""
    try:
        is_completion = "prompt" in body and not {"messages", "input"} & body.keys()
        fields = _completion(body, choice) if is_completion else _conversation(body)
        # Lone surrogates and NaN pass a JSON parser, and fail here.
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
        return LoggedRequest.model_validate(fields)
    except (AttributeError, LookupError, TypeError, ValueError):
        return LoggedRequest()


def user_of(body: Json) -> str | None:
    """The end user, under any of the protocols' names for one."""
    metadata = body.get("metadata")
    anthropics = metadata.get("user_id") if isinstance(metadata, dict) else None
    names = (body.get("user"), body.get("safety_identifier"), anthropics)
    return next((short_id(name) for name in names if name and isinstance(name, str)), None)


def _completion(body: Json, choice: int) -> Json:
    prompt = body["prompt"]
    if isinstance(prompt, list):
        prompt = prompt[choice // int(body.get("n") or 1)]
    return {"prompt": prompt} if prompt.strip() else {}


def _conversation(body: Json) -> Json:
    # Earlier turns that the server keeps are not in the body.
    if body.get("previous_response_id"):
        return {}
    items = body["messages"] if "messages" in body else body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages = [message for item in items for message in _messages(item)]
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        return {}
    if system := body.get("system") or body.get("instructions"):
        messages.insert(0, {"role": "system", "content": _text(system)})
    return {
        "messages": messages,
        "tools": [_tool(tool) for tool in body.get("tools") or ()] or None,
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "response_format": body.get("response_format") or _response_format(body),
        **{name: body.get(name) for name in _TEMPLATE_FIELDS},
    }


def _messages(item: Json) -> list[Json]:
    kind = item.get("type")
    if kind in _THOUGHTS:
        return []
    if kind == "function_call":
        call = _call(item["call_id"], item["name"], item["arguments"])
        return [{"role": "assistant", "content": "", "tool_calls": [call]}]
    if kind == "function_call_output":
        return [_result(item["call_id"], item["output"])]
    if item["role"] not in _ROLES:
        raise ValueError("unknown role")
    message = {"role": item["role"]} | {key: item[key] for key in _MESSAGE_FIELDS if item.get(key)}
    calls = [{**call} for call in message.pop("tool_calls", ())]
    results, texts = [], []
    for part in _parts(item.get("content")):
        if part["type"] == "tool_use":
            calls.append(_call(part["id"], part["name"], json.dumps(part["input"])))
        elif part["type"] == "tool_result":
            results.append(_result(part["tool_use_id"], part.get("content")))
        elif part["type"] not in _THOUGHTS:
            texts.append(part)
    message |= {"content": _text(texts)} | ({"tool_calls": calls} if calls else {})
    return results if results and not texts else [*results, message]


def _parts(content: Any) -> list[Json]:
    parts = [content] if isinstance(content, str) else content or []
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _text(content: Any) -> str:
    parts = _parts(content)
    if any(part["type"] not in _TEXT_PARTS for part in parts):
        raise ValueError("a part is not text")
    return "\n".join(part[_TEXT_PARTS[part["type"]]] for part in parts)


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call_id: str, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": _text(content)}


def _tool(tool: Json) -> Json:
    if "function" in tool:
        return tool
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool.get("parameters", tool.get("input_schema")),
        "strict": tool.get("strict"),
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def _tool_choice(choice: Any) -> str | Json | None:
    if isinstance(choice, dict) and "function" not in choice:
        if "name" in choice:
            return {"type": "function", "function": {"name": choice["name"]}}
        choice = choice["type"]
    if choice is None or isinstance(choice, dict):
        return choice
    return {"auto": "auto", "none": "none", "required": "required", "any": "required"}[choice]


def _response_format(body: Json) -> Json | None:
    given = (body.get("text") or body.get("output_config") or {}).get("format")
    if not given or given["type"] != "json_schema":
        return given or None
    schema = {key: value for key, value in given.items() if key != "type"}
    return {"type": "json_schema", "json_schema": {"name": "answer", **schema}}
