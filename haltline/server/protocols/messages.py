"""Anthropic's Messages."""

from haltline.server.protocols.form import Json, OneAnswer, notice


class Messages(OneAnswer):
    def reply(self, reply: Json) -> Json:
        if self.blocked:
            content = [{"type": "text", "text": notice(self.blocked)}]
            reply = reply | {"content": content, "stop_reason": "refusal", "stop_sequence": None}
        return reply | self.monitor(self.decision)

    def events(self, event: Json | None, first: Json | None, sent: int) -> list[Json]:
        if event is None:
            return []
        if event.get("type") != "message_delta":
            return [] if self.blocked and event.get("type", "").startswith("content_") else [event]
        event = event | self.monitor(self.decision)
        if not self.blocked:
            return [event]
        delta = {"type": "text_delta", "text": notice(self.blocked)}
        return [
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": {"type": "text", "text": ""},
            },
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            event | {"delta": {"stop_reason": "refusal", "stop_sequence": None}},
        ]
