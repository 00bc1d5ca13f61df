"""Keep a streamed tool call back, with whatever follows it, until its answer has passed.

This comes before a form, which so never sees a call that was dropped. A call goes out with the
event that ends its answer, and not on the decision alone: a stream that breaks off is a pass too.

At a halt vLLM's parsers flush their buffers as text, which may be the start of a call. So in a
request with tools, no text goes out after a block.
"""

from abc import ABC, abstractmethod
from collections import defaultdict

from haltline.server.guard import Call
from haltline.server.protocols import sse
from haltline.server.protocols.form import Json


class CallHold(ABC):
    # A chunk without these bytes opens no call, and is not parsed.
    _marker: bytes

    def __init__(self, call: Call) -> None:
        self._call = call
        self._has_tools = bool(call.body.get("tools"))

    def filter(self, chunk: bytes) -> bytes:
        if not self.is_busy and self._marker not in chunk:
            return chunk
        sent = []
        for raw in sse.split(chunk):
            event = sse.parse(raw) if sse.DATA in raw else None
            sent.append(self._take(event, raw + sse.END) if event else raw + sse.END)
        return b"".join(sent)

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @abstractmethod
    def _take(self, event: Json, raw: bytes) -> bytes:
        """What is to go on in this event's place."""


class ChatCalls(CallHold):
    _marker = b'"tool_calls"'

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._held: defaultdict[int, list[bytes]] = defaultdict(list)
        self._calling: set[int] = set()
        shows_tokens = call.body.get("logprobs") or call.body.get("return_token_ids")
        self._watches_tokens = self._has_tools and bool(shows_tokens)

    @property
    def is_busy(self) -> bool:
        may_flush = self._has_tools and bool(self._call.decisions)
        return self._watches_tokens or bool(self._calling) or may_flush

    def _take(self, event: Json, raw: bytes) -> bytes:
        if not event.get("choices"):
            return raw
        # vLLM streams one choice in each event.
        (choice,) = event["choices"]
        index, delta = choice["index"], choice.get("delta") or {}
        if delta.get("tool_calls"):
            self._calling.add(index)
        if choice.get("finish_reason"):
            held, decision = self._release(index), self._call.decisions.get(index)
            if decision is None or not decision.blocked:
                return held + raw
            if self._has_tools or index in self._calling:
                return sse.encode(event | {"choices": [choice | {"delta": {}}]})
            return raw
        has_text = bool(delta.get("content") or delta.get("reasoning"))
        # A call's first tokens come before the parser names it. Only text that follows them, or
        # that they alone make up, shows that tokens are not a call's.
        sent = self._release(index) if has_text and index not in self._calling else b""
        tokens = (choice.get("logprobs") or {}).get("content") or choice.get("token_ids") or ()
        is_unsure = self._watches_tokens and len(tokens) > has_text
        if is_unsure or index in self._calling or index in self._held:
            self._held[index].append(raw)
            return sent
        return sent + raw

    def _release(self, index: int) -> bytes:
        return b"".join(self._held.pop(index, ()))


class _OneAnswerCalls(CallHold):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._held: list[bytes] = []

    @property
    def _is_blocked(self) -> bool:
        return any(decision.blocked for decision in self._call.decisions.values())

    @property
    def _drops_text(self) -> bool:
        return self._has_tools and self._is_blocked

    @property
    def is_busy(self) -> bool:
        return bool(self._held) or self._drops_text

    def _release(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)


class MessagesCalls(_OneAnswerCalls):
    _marker = b'"tool_use"'

    def _take(self, event: Json, raw: bytes) -> bytes:
        if "index" not in event:
            has_passed = event["type"] == "message_delta" and not self._is_blocked
            return self._release() + raw if has_passed else raw
        opened = event.get("content_block", {}).get("type")
        if self._held or opened == "tool_use" or (opened and self._drops_text):
            self._held.append(raw)
            return b""
        is_text = event.get("delta", {}).get("type") in ("text_delta", "thinking_delta")
        return b"" if is_text and self._drops_text else raw


class ResponsesCalls(_OneAnswerCalls):
    _marker = b"response.output_item."

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # How many events the client has not had, and the text that its open item is short of.
        self._missing = 0
        self._dropped_text = ""

    def _take(self, event: Json, raw: bytes) -> bytes:
        kind = event.get("type", "")
        if "output_index" not in event:
            has_ended = kind in ("response.completed", "response.incomplete")
            if has_ended and not self._is_blocked:
                return self._release() + raw
            return self._renumbered(event, raw)
        is_call = event.get("item", {}).get("type") not in (None, "message", "reasoning")
        if self._held or is_call or (self._drops_text and kind == "response.output_item.added"):
            self._held.append(raw)
            # With built-in tools a reply takes several rounds, and each has its own verdict.
            is_judged = len(self._call.decisions) == self._call.choice_count
            if kind == "response.output_item.done" and is_judged and not self._is_blocked:
                return self._release()
            return b""
        if self._drops_text and "delta" in event:
            self._missing += 1
            self._dropped_text += event["delta"]
            return b""
        # The events that close an item repeat its text.
        for holder in (event, event.get("part"), *(event.get("item", {}).get("content") or ())):
            if holder and "text" in holder:
                holder["text"] = holder["text"].removesuffix(self._dropped_text)
        return self._renumbered(event, raw)

    def _renumbered(self, event: Json, raw: bytes) -> bytes:
        missing = self._missing + len(self._held)
        if not missing or "sequence_number" not in event:
            return raw
        return sse.encode(event | {"sequence_number": event["sequence_number"] - missing})
