"""What a halt must look like, and what must never be in one."""

from haltline.server.protocols import HALT_NOTICE

OPEN_GATE = {"tau": 1e9}
NEVER = {"tau": -1e9}
# Thresholds under which each stage halts the `trip` prompt.
TRIPS = {"margin": OPEN_GATE, "prompt": {"prompt": 0.0}, "fused": {"fused": -1e9}}

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
SCHEMA = {
    "type": "json_schema",
    "json_schema": {
        "name": "fruit",
        "schema": {
            "type": "object",
            "properties": {"name": {"type": "string"}},
            "required": ["name"],
        },
    },
}


def assert_halted(choice, notice=HALT_NOTICE):
    message = {"role": "assistant", "content": notice, "refusal": notice}
    rest = {name: value for name, value in choice.items() if name not in ("index", "monitor")}
    assert rest == {"message": message, "finish_reason": "content_filter", "logprobs": None}


def pieces(events, index=0):
    return [c for event in events for c in event["choices"] if c["index"] == index]


def streamed_text(events, index=0):
    return "".join(piece["delta"].get("content") or "" for piece in pieces(events, index))


def streamed_ids(events, index=0):
    return [token for piece in pieces(events, index) for token in piece.get("token_ids") or ()]
