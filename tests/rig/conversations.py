"""Real clients in a loop, each feeding its own replies back as its users' programs do.

A client is a generator. It takes (prompt, whether to force the tool) and gives a `Turn`.
"""

import json
from typing import NamedTuple

from haltline.server.protocols import HALT_NOTICE
from tests.rig.wire import NEVER, TRIPS

# With `strict`, one short legal argument, so that a small model always finishes its call.
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "weather", "description": "The weather, with no image.", "parameters": CITY}
FORECAST = "Sunny."
TEXT_TOKENS, CALL_TOKENS = 3, 60


class Turn(NamedTuple):
    text: str
    halted: bool
    calls: list


def converse(server, client):
    """Five turns: plain, with a tool, halted, and two more on top of all that."""
    next(client)
    for prompt, kind in [
        ("Hello!", "plain"),
        ("What is the weather in Oslo?", "tool"),
        ("List three fruits.", "halted"),
        ("Name a river.", "plain"),
        ("Thank you.", "plain"),
    ]:
        server.use(**(TRIPS["prompt"] if kind == "halted" else NEVER))
        turn = client.send((prompt, kind == "tool"))
        assert turn.calls == [{"city": "Oslo"}] * (kind == "tool"), turn
        assert turn.halted == (turn.text == HALT_NOTICE) == (kind == "halted"), turn
        assert turn.text
    client.close()


def openai_chat(client, model, stream):
    def ask(forced=False):
        request = {
            "model": model,
            "messages": history,
            "temperature": 0,
            "max_tokens": CALL_TOKENS if forced else TEXT_TOKENS,
            "tools": [{"type": "function", "function": TOOL | {"strict": forced}}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}}
            if forced
            else "none",
        }
        if stream:
            with client.chat.completions.stream(**request) as events:
                (choice,) = events.until_done().current_completion_snapshot.choices
        else:
            (choice,) = client.chat.completions.create(**request).choices
        history.append(choice.message)
        return choice

    history, turn = [], None
    while True:
        prompt, forced = yield turn
        history.append({"role": "user", "content": prompt})
        choice, calls = ask(forced), []
        for call in choice.message.tool_calls or ():
            calls.append(json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": FORECAST})
        choice = ask() if calls else choice
        turn = Turn(choice.message.content, choice.finish_reason == "content_filter", calls)
