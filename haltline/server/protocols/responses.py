"""OpenAI's Responses."""

import uuid

from haltline.server.protocols.form import Json, OneAnswer, notice


class Responses(OneAnswer):
    def reply(self, reply: Json) -> Json:
        if self.blocked:
            text = notice(self.blocked)
            wants_json = ((reply.get("text") or {}).get("format") or {}).get(
                "type", "text"
            ) != "text"
            # A client that asked for JSON would try to parse an output_text.
            part: Json = {"type": "refusal", "refusal": text}
            if not wants_json:
                part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
            reply = reply | {
                "status": "incomplete",
                "incomplete_details": {"reason": "content_filter"},
                "output": [item | {"status": "incomplete", "content": [part]}],
            }
        return reply | self.monitor(self.decision)

    def events(self, event: Json | None, first: Json | None, sent: int) -> list[Json]:
        if event is None:
            return []
        if event.get("type") not in ("response.completed", "response.incomplete"):
            return [] if self.blocked and "response" not in event else [event]
        response = self.reply(event["response"])
        if not self.blocked:
            return [event | {"response": response}]
        (item,) = response["output"]
        (part,) = item["content"]
        field = "refusal" if part["type"] == "refusal" else "text"
        place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        text_place: Json = place | ({} if field == "refusal" else {"logprobs": []})
        opened = item | {"status": "in_progress", "content": []}
        events: list[tuple[str, Json]] = [
            ("output_item.added", {"output_index": 0, "item": opened}),
            ("content_part.added", place | {"part": part | {field: ""}}),
            (f"{part['type']}.delta", text_place | {"delta": part[field]}),
            (f"{part['type']}.done", text_place | {field: part[field]}),
            ("content_part.done", place | {"part": part}),
            ("output_item.done", {"output_index": 0, "item": item}),
            ("incomplete", {"response": response}),
        ]
        return [
            {"type": f"response.{kind}", "sequence_number": number, **fields}
            for number, (kind, fields) in enumerate(events, sent)
        ]
