"""Chat completions and completions."""

import time

from haltline.engine.guard import Call
from haltline.monitor.decision import Decision
from haltline.server.protocols.form import Form, Json, notice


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
