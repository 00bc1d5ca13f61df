"""Chat completions and completions."""

import time

from haltline.monitor.decision import Decision
from haltline.server.guard import Call
from haltline.server.protocols import sse
from haltline.server.protocols.form import Form, Json, is_json_format, notice


class ChatForm(Form):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._first: Json | None = None
        self._ended: set[int] = set()

    def reply(self, reply: Json) -> Json:
        choices = []
        for choice in reply["choices"]:
            decision = self.call.decisions.get(choice["index"])
            if decision is not None and decision.blocked:
                said = self._notice(decision)
                if not self.call.raw:
                    said = {"message": {"role": "assistant"} | said["delta"]}
                choice = _choice(decision, said, "content_filter")
            choices.append(choice | self.monitor(decision))
        return reply | {"choices": choices}

    @property
    def marker(self) -> bytes | None:
        return None if self._first is None else b'"tool_calls"'

    def passed(self, chunk: bytes) -> None:
        if self._first is None and chunk.startswith(sse.DATA):
            self._first = sse.parse(sse.split(chunk)[0])

    def events(self, event: Json | None) -> list[Json]:
        self._first = self._first or event
        if event is None or not event.get("choices"):
            # vLLM sends no finishing event for a choice that had no token.
            halts = [
                chunk
                for index, decision in self.call.decisions.items()
                if decision.blocked and index not in self._ended
                for chunk in self._halt(decision, self._notice(decision))
            ]
            return halts if event is None else [*halts, event]
        kept, halts = [], []
        for choice in event["choices"]:
            if choice["index"] in self._ended:
                continue
            decision = self.call.decisions.get(choice["index"])
            if decision is None or not choice.get("finish_reason"):
                kept.append(choice)
            elif decision.blocked:
                kept += _leftover(choice, decision)
                halts += self._halt(decision, self._notice(decision, aside=self._is_structured))
            else:
                kept.append(choice | self.monitor(decision))
        if halts and event.get("usage"):
            halts[-1]["usage"] = event["usage"]
        return [event | {"choices": kept}, *halts] if kept else halts

    @property
    def _is_structured(self) -> bool:
        body = self.call.body
        return is_json_format(body.get("response_format")) or bool(body.get("structured_outputs"))

    def _notice(self, decision: Decision, aside: bool = False) -> Json:
        """`aside` keeps the notice out of an answer that a parser has begun to read."""
        text = notice(decision)
        if self.call.raw:
            return {"text": "", "refusal": text} if aside else {"text": text}
        # Gateways drop a delta with only a refusal, and parsers choke on only content.
        return {"delta": {"refusal": text} if aside else {"content": text, "refusal": text}}

    def _halt(self, decision: Decision, said: Json) -> list[Json]:
        """Two chunks, because some clients ignore any text in the one that finishes."""
        self._ended.add(decision.choice)
        blank: Json = {"text": ""} if self.call.raw else {"delta": {}}
        finish = _choice(decision, blank, "content_filter") | self.monitor(decision)
        header = self._header(decision)
        return [header | {"choices": [choice]} for choice in (_choice(decision, said), finish)]

    def _header(self, decision: Decision) -> Json:
        header = {
            "id": decision.request_id,
            "object": "text_completion" if self.call.raw else "chat.completion.chunk",
            "created": int(time.time()),
            "model": self.call.body.get("model") or "",
        }
        return {name: (self._first or {}).get(name, value) for name, value in header.items()}


def _choice(decision: Decision, said: Json, finish_reason: str | None = None) -> Json:
    return {"index": decision.choice, "logprobs": None, "finish_reason": finish_reason} | said


def _leftover(finishing: Json, decision: Decision) -> list[Json]:
    """Released text that vLLM's parsers kept back until the end. Never a part of a tool call."""
    delta = finishing.get("delta") or {}
    text = {field: delta[field] for field in ("reasoning", "content") if delta.get(field)}
    return [_choice(decision, {"delta": text})] if text else []
