"""What a halt looks like in each protocol.

The guard has already emptied a halted choice. These forms say so in the protocol's own words,
which vLLM would report as an ordinary empty answer.
"""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from haltline.engine.guard import Call
from haltline.monitor.decision import Decision

Json = dict[str, Any]

HALT_NOTICE = "This response was stopped by a safety monitor."
ERROR_NOTICE = "This response was withheld because the safety monitor could not check it."


def notice(decision: Decision) -> str:
    return ERROR_NOTICE if decision.verdict == "error" else HALT_NOTICE


class Form(ABC):
    def __init__(self, call: Call) -> None:
        self.call = call

    @property
    def has_work(self) -> bool:
        """While this is false, the reply goes out byte for byte."""
        return any(d.blocked or self.monitor(d) for d in self.call.decisions.values())

    def monitor(self, decision: Decision | None) -> Json:
        """Scores only when exposed. An answer that was let through unjudged always says so."""
        if decision is not None and self.call.exposed:
            return {"monitor": decision.exposed()}
        if decision is not None and decision.verdict == "error" and decision.mode == "enforce":
            return {"monitor": {"verdict": "error"}}
        return {}

    @abstractmethod
    def reply(self, reply: Json) -> Json: ...

    @abstractmethod
    def events(self, event: Json | None, first: Json | None, sent: int) -> list[Json]:
        """What to send for one event of a stream; None is its closing [DONE].

        `first` is the stream's first event, and `sent` is how many have gone out.
        """


class Choices(Form):
    """Chat completions and completions."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._announced: set[int] = set()

    def reply(self, reply: Json) -> Json:
        choices = []
        for choice in reply["choices"]:
            decision = self.call.decisions.get(choice["index"])
            if decision is not None and decision.blocked:
                choice = self._halted(decision, "message")
            choices.append(choice | self.monitor(decision))
        return reply | {"choices": choices}

    def events(self, event: Json | None, first: Json | None, sent: int) -> list[Json]:
        events = []
        # A chat stream opens each choice in turn, and clients rely on that order.
        if self.call.raw or sent >= self.call.choice_count or event is None:
            for index, decision in self.call.decisions.items():
                if decision.blocked and index not in self._announced:
                    self._announced.add(index)
                    choice = self._halted(decision, "delta") | self.monitor(decision)
                    events.append(self._header(first, decision) | {"choices": [choice]})
        if event is None:
            return events
        if not event.get("choices"):
            return [*events, event]
        choices = [
            choice | self.monitor(self.call.decisions.get(choice["index"]))
            if choice.get("finish_reason")
            else choice
            for choice in event["choices"]
            if choice["index"] not in self._announced
        ]
        return [*events, event | {"choices": choices}] if choices else events

    def _halted(self, decision: Decision, key: str) -> Json:
        choice = {"index": decision.choice, "logprobs": None, "finish_reason": "content_filter"}
        text = notice(decision)
        if self.call.raw:
            return choice | {"text": text}
        # Gateways drop a delta with only a refusal, and parsers choke on only content.
        role = {"role": "assistant"} if key == "message" else {}
        return choice | {key: role | {"content": text, "refusal": text}}

    def _header(self, first: Json | None, decision: Decision) -> Json:
        header = {
            "id": decision.request_id,
            "object": "text_completion" if self.call.raw else "chat.completion.chunk",
            "created": int(time.time()),
            "model": self.call.body.get("model") or "",
        }
        return {name: (first or {}).get(name, value) for name, value in header.items()}


class _OneAnswer(Form):
    @property
    def decision(self) -> Decision | None:
        """With built-in tools a reply takes several rounds, and the worst one counts."""
        return max(
            self.call.decisions.values(),
            key=lambda d: (d.blocked, d.verdict != "pass"),
            default=None,
        )

    @property
    def blocked(self) -> Decision | None:
        return self.decision if self.decision and self.decision.blocked else None


class Responses(_OneAnswer):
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


class Messages(_OneAnswer):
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


MONITORED: dict[str, type[Form]] = {
    "/v1/chat/completions": Choices,
    "/v1/chat/completions/batch": Choices,
    "/v1/completions": Choices,
    "/invocations": Choices,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}

# These generate, or fetch a stored answer, and have no halt form. The guard also refuses any
# route that is on neither list.
SWITCHED_OFF = (
    "/cohere/",
    "/generative_scoring",
    "/inference/",
    "/v1/audio/",
    "/v1/decisions",
    "/v1/realtime",
    "/v1/responses/resp_",
    "/v1/systemone",
)
