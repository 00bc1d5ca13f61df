"""Apply a protocol's form to a reply on its way out."""

import json
from collections.abc import Awaitable

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from haltline.server.protocols import sse
from haltline.server.protocols.chat import ChatForm
from haltline.server.protocols.form import Form
from haltline.server.protocols.messages import Messages
from haltline.server.protocols.responses import Responses
from haltline.server.protocols.tool_calls import CallHold, ChatCalls, MessagesCalls, ResponsesCalls

_CALL_HOLDS: dict[type[Form], type[CallHold]] = {
    ChatForm: ChatCalls,
    Messages: MessagesCalls,
    Responses: ResponsesCalls,
}


class Rewriter:
    """An ASGI `send`."""

    def __init__(self, form: Form, send: Send) -> None:
        self._form, self._send = form, send
        self._streaming = False
        self._start: Message | None = None
        self._buffer = b""
        self._calls: CallHold | None = None
        call = form.call
        # A chunk that lacks it can go out unseen, until there is a decision.
        self._marker: bytes | None = None
        self._decisions = call.decisions
        follows_answer = any(rule.signal.follows_answer for rule in call.policy.rules)
        if call.policy.enforcing and follows_answer and not call.raw:
            self._calls = _CALL_HOLDS[type(form)](call)

    def __call__(self, message: Message) -> Awaitable[None]:
        marker = self._marker
        if marker and not self._decisions and marker not in message.get("body", b""):
            return self._send(message)
        return self._rewrite(message)

    async def _rewrite(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._streaming = kind.startswith("text/event-stream")
            if message["status"] == 200 and not self._streaming and self._form.has_work:
                self._start = message
                return
        elif self._streaming:
            message["body"] = self._stream(message.get("body", b""))
            is_busy = self._calls is not None and self._calls.is_busy
            self._marker = None if is_busy else self._form.marker
        elif self._start is not None:
            self._buffer += message.get("body", b"")
            if message.get("more_body"):
                return
            message["body"] = sse.dump(self._form.reply(json.loads(self._buffer)))
            MutableHeaders(scope=self._start)["content-length"] = str(len(message["body"]))
            await self._send(self._start)
        await self._send(message)

    def _stream(self, chunk: bytes) -> bytes:
        if self._calls is not None:
            chunk = self._calls.filter(chunk)
        if not self._form.has_work:
            self._form.passed(chunk)
            return chunk
        return b"".join(map(self._event, sse.split(chunk)))

    def _event(self, raw: bytes) -> bytes:
        if sse.DATA not in raw:
            return raw + sse.END
        event = sse.parse(raw)
        events = self._form.events(event)
        if events == [event]:
            return raw + sse.END
        rewritten = b"".join(map(sse.encode, events))
        return rewritten + raw + sse.END if event is None else rewritten
