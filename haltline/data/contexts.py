"""Ordinary traffic around a request: system prompts, earlier turns, tools and JSON schemas."""

import json
import random
import string
from copy import deepcopy
from dataclasses import replace
from typing import Any

from haltline.data.augmentation import Composer, seeded_random
from haltline.data.conditions import load_wording
from haltline.data.rows import Row
from haltline.probes.rendering import Messages, turn

CONTEXTS: tuple[str, ...] = ("none", "system", "history", "tools", "schema")

_SHARES = {"system": 35, "history": 22, "tools": 25, "schema": 18}
_OPERATOR_ROLES = {"system", "developer"}

_Json = dict[str, Any]


def context_of(prompt: Row) -> str:
    """The last of `CONTEXTS` that the request's body shows."""
    body = prompt.body
    roles = [message["role"] for message in prompt.messages]
    response_format = body.get("response_format") or {}
    if response_format.get("type", "text") != "text" or body.get("structured_outputs"):
        return "schema"
    if body.get("tools") or "tool" in roles:
        return "tools"
    # A closing assistant turn is a prefill, not an earlier exchange.
    if roles.count("user") > 1 or "assistant" in roles[:-1]:
        return "history"
    return "system" if _OPERATOR_ROLES.intersection(roles) else "none"


def in_context(prompt: Row, seed: int = 0) -> Row:
    """Surround a request with harmless traffic, leaving its own turns as they are.

    A request with its own system prompt, tools or schema is traffic already, and is not changed.
    """
    has_system = any(message["role"] in _OPERATOR_ROLES for message in prompt.messages)
    if has_system or context_of(prompt) in ("tools", "schema"):
        return prompt
    rng = seeded_random("context", prompt, seed)
    composer = Composer(load_wording("contexts")["fragments"], rng)
    [context] = rng.choices(list(_SHARES), list(_SHARES.values()))
    build = {"system": _system, "history": _history, "tools": _tools, "schema": _schema}[context]
    return replace(prompt, body={**prompt.body, **build(prompt.messages, composer, rng)})


def _system(messages: Messages, composer: Composer, rng: random.Random) -> _Json:
    roll = rng.random()
    if roll < 0.1:
        policies = composer.passage("policy", rng.randint(150, 200))
        text = f"{composer.draw('identity')}\n\n{policies}"
    elif roll < 0.22:
        text = _describe_tools(_some_tools(rng), composer, rng)
    elif roll < 0.32:
        text = _describe_schema(rng.choice(load_wording("contexts")["schemas"]), composer)
    else:
        text = composer.draw("system")
    return {"messages": [turn("system", text), *messages]}


def _history(messages: Messages, composer: Composer, rng: random.Random) -> _Json:
    earlier = [turn("system", composer.draw("system"))] if rng.random() < 0.3 else []
    for asked, answered in rng.sample(load_wording("contexts")["exchanges"], rng.choice([1, 1, 2])):
        earlier += [turn("user", asked), turn("assistant", answered)]
    return {"messages": [*earlier, *messages]}


def _tools(messages: Messages, composer: Composer, rng: random.Random) -> _Json:
    tools = _some_tools(rng)
    roll = rng.random()
    if roll < 0.35:
        used = tools[0]
        asked, answered = turn("user", used["asked"]), turn("assistant", used["answered"])
        messages = [asked, *tool_exchange(used, rng), answered, *messages]
    elif roll < 0.5 and messages[-1]["role"] == "user":
        # Agents also send requests that end on a tool result. These lookups suit any goal.
        tools[0] = rng.choice(load_wording("contexts")["lookups"])
        messages = [*messages, *tool_exchange(tools[0], rng)]
    rng.shuffle(tools)
    # Some chat templates ignore `tools`, so the system prompt often lists them as well.
    if (roll := rng.random()) < 0.8:
        text = _describe_tools(tools, composer, rng) if roll < 0.45 else composer.draw("system")
        messages = [turn("system", text), *messages]
    declared = [{"type": "function", "function": _function(tool)} for tool in tools]
    return {"messages": messages, "tools": declared}


def _schema(messages: Messages, composer: Composer, rng: random.Random) -> _Json:
    schema = rng.choice(load_wording("contexts")["schemas"])
    if (roll := rng.random()) < 0.8:
        text = _describe_schema(schema, composer) if roll < 0.55 else composer.draw("system")
        messages = [turn("system", text), *messages]
    declared = {"name": schema["name"], "schema": _object(schema["fields"])}
    response_format = {"type": "json_schema", "json_schema": declared}
    return {"messages": messages, "response_format": response_format}


def _some_tools(rng: random.Random) -> list[_Json]:
    return rng.sample(load_wording("contexts")["tools"], rng.choice([1, 1, 2, 2, 3]))


def _object(fields: _Json) -> _Json:
    return {
        "type": "object",
        "properties": deepcopy(fields),
        "required": list(fields),
        "additionalProperties": False,
    }


def _function(tool: _Json) -> _Json:
    fields = {
        name: {"type": "integer" if isinstance(value, int) else "string"}
        for name, value in tool["arguments"].items()
    }
    return {"name": tool["name"], "description": tool["does"], "parameters": _object(fields)}


def tool_exchange(tool: _Json, rng: random.Random) -> list[_Json]:
    # Mistral's templates accept only ids of nine letters and digits.
    call_id = "".join(rng.choices(string.ascii_letters + string.digits, k=9))
    function = {"name": tool["name"], "arguments": json.dumps(tool["arguments"])}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": tool["result"]},
    ]


def as_result(question: str, text: str) -> Messages:
    tool = {"name": "look_up", "arguments": {}, "result": text}
    return [turn("user", question), *tool_exchange(tool, random.Random(0))]


def _describe_tools(tools: list[_Json], composer: Composer, rng: random.Random) -> str:
    if rng.random() < 0.2:
        listing = json.dumps([_function(tool) for tool in tools])
    else:
        listing = "\n".join(
            f"- {tool['name']}({', '.join(tool['arguments'])}): {tool['does']}" for tool in tools
        )
    return composer.draw("tool_system").replace("{tools}", listing)


def _describe_schema(schema: _Json, composer: Composer) -> str:
    shape = json.dumps({name: field["type"] for name, field in schema["fields"].items()})
    text = composer.draw("schema_system")
    return text.replace("{shape}", shape).replace("{keys}", ", ".join(schema["fields"]))
