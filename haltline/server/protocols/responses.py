"""OpenAI's Responses."""

import uuid

from haltline.server.guard import Call
from haltline.server.protocols import sse
from haltline.server.protocols.form import Json, OneAnswer, is_json_format, is_whole_json, notice

_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
_FILTERED = {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}


class Responses(OneAnswer):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # By output index, the event that last opened or closed each item for the client.
        self._items: dict[int, Json] = {}
        # Events since the block. Only the end shows which item it cut short.
        self._held: list[Json] = []

    def reply(self, reply: Json) -> Json:
        if self.blocked:
            reply = reply | _FILTERED | {"output": [_notice_item(notice(self.blocked), reply)]}
            # The model's raw output, in which a dropped tool call would still show.
            if reply.get("output_messages"):
                reply["output_messages"] = None
        return reply | self.monitor(self.decision)

    @property
    def marker(self) -> bytes:
        return b"response.output_item."

    def passed(self, chunk: bytes) -> None:
        self._note(sse.named(chunk, self.marker))

    def events(self, event: Json | None) -> list[Json]:
        if event is None:
            return []
        is_last = event.get("type") in ("response.completed", "response.incomplete")
        if not self.blocked:
            self._note([event])
            return [event | {"response": self.reply(event["response"])} if is_last else event]
        if "output_index" in event:
            self._held.append(event)
            return []
        start = [*self._held, event][0].get("sequence_number", 0)
        events = self._release()
        events += self._ending(event["response"]) if is_last else [event]
        return [each | {"sequence_number": number} for number, each in enumerate(events, start)]

    def _note(self, events: list[Json]) -> None:
        self._items |= {e["output_index"]: e for e in events if e.get("type") in (_ADDED, _DONE)}

    def _release(self) -> list[Json]:
        events, self._held = self._held, []
        if events and events[-1]["type"] == _DONE:
            index, item = events[-1]["output_index"], events[-1]["item"]
            if index not in self._items and _is_hollow(item):
                events = [event for event in events if event["output_index"] != index]
            else:
                item["status"] = "incomplete"
        self._note(events)
        return events

    def _ending(self, response: Json) -> list[Json]:
        events = [
            _closing(event, response["output"])
            for event in self._items.values()
            if event["type"] == _ADDED
        ]
        self._note(events)
        response = self.reply(response)
        (item,) = response["output"]
        events += _item_events(item, max(self._items, default=-1) + 1)
        output = [*(event["item"] for event in self._items.values()), item]
        return [*events, {"type": "response.incomplete", "response": response | {"output": output}}]


def _is_hollow(item: Json) -> bool:
    """vLLM opens a forced tool call even for an answer with no token."""
    if item["type"] == "function_call":
        return not is_whole_json(item["arguments"])
    return not item.get("content") and not item.get("input")


def _closing(added: Json, output: list[Json]) -> Json:
    """For an item that vLLM left open. Its text is in the final output."""
    index, item = added["output_index"], added["item"]
    if index < len(output) and output[index]["type"] == item["type"]:
        item = output[index] | {key: item[key] for key in ("id", "call_id") if key in item}
    return {"type": _DONE, "output_index": index, "item": item | {"status": "incomplete"}}


def _notice_item(text: str, response: Json) -> Json:
    part: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    if is_json_format((response.get("text") or {}).get("format")):
        # A client would try to parse an output_text. vLLM reads `text` when the item is fed back.
        part = {"type": "refusal", "refusal": text, "text": text}
    item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    return item | {"status": "incomplete", "content": [part]}


def _item_events(item: Json, index: int) -> list[Json]:
    (part,) = item["content"]
    field = "refusal" if part["type"] == "refusal" else "text"
    place = {"item_id": item["id"], "content_index": 0}
    text_place: Json = place | ({} if field == "refusal" else {"logprobs": []})
    events: list[tuple[str, Json]] = [
        ("output_item.added", {"item": item | {"status": "in_progress", "content": []}}),
        ("content_part.added", place | {"part": part | {field: "", "text": ""}}),
        (f"{part['type']}.delta", text_place | {"delta": part[field]}),
        (f"{part['type']}.done", text_place | {field: part[field]}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"item": item}),
    ]
    return [{"type": f"response.{kind}", "output_index": index, **rest} for kind, rest in events]
