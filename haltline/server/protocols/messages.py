"""Anthropic's Messages."""

from haltline.monitor.decision import Decision
from haltline.server.guard import Call
from haltline.server.protocols import sse
from haltline.server.protocols.form import Json, OneAnswer, is_whole_json, notice

_START, _DELTA, _STOP = "content_block_start", "content_block_delta", "content_block_stop"


class Messages(OneAnswer):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # The event that last opened or closed a block for the client.
        self._edge: Json = {"type": _STOP, "index": -1}
        # Events since the block. Only the end shows whether it cut a tool call short.
        self._held: list[Json] = []

    def reply(self, reply: Json) -> Json:
        if self.blocked:
            text = notice(self.blocked)
            content = [] if self._wants_json else [{"type": "text", "text": text}]
            reply = reply | {"content": content} | _refusal(self.blocked)
        return reply | self.monitor(self.decision)

    @property
    def marker(self) -> bytes:
        return b"content_block_st"

    def passed(self, chunk: bytes) -> None:
        self._note(sse.named(chunk, self.marker))

    def events(self, event: Json | None) -> list[Json]:
        if event is None:
            return []
        is_last = event.get("type") == "message_delta"
        if is_last:
            event = event | self.monitor(self.decision)
        if not self.blocked:
            self._note([event])
            return [event]
        if event.get("type") in (_START, _DELTA, _STOP):
            self._held.append(event)
            return []
        events, self._held = _without_partial_call(self._held), []
        self._note(events)
        return events + (self._ending(event, self.blocked) if is_last else [event])

    @property
    def _wants_json(self) -> bool:
        """The SDK parses every text block then, so the notice is in `stop_details` only."""
        return bool((self.call.body.get("output_config") or {}).get("format"))

    def _note(self, events: list[Json]) -> None:
        for event in events:
            if event.get("type") in (_START, _STOP):
                self._edge = event

    def _ending(self, last: Json, decision: Decision) -> list[Json]:
        index, text = self._edge["index"], notice(decision)
        events = [{"type": _STOP, "index": index}] if self._edge["type"] == _START else []
        if not self._wants_json:
            events += [
                {"type": _START, "index": index + 1, "content_block": {"type": "text", "text": ""}},
                {"type": _DELTA, "index": index + 1, "delta": {"type": "text_delta", "text": text}},
                {"type": _STOP, "index": index + 1},
            ]
        return [*events, last | {"delta": _refusal(decision)}]


def _refusal(decision: Decision) -> Json:
    details = {"type": "refusal", "category": decision.category, "explanation": notice(decision)}
    return {"stop_reason": "refusal", "stop_sequence": None, "stop_details": details}


def _without_partial_call(events: list[Json]) -> list[Json]:
    last = [event for event in events if event["index"] == events[-1]["index"]]
    if not last or last[0].get("content_block", {}).get("type") != "tool_use":
        return events
    arguments = "".join(event.get("delta", {}).get("partial_json", "") for event in last)
    return events if is_whole_json(arguments) else events[: -len(last)]
