"""Apply a protocol's form to a reply on its way out."""

import json

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from haltline.server.protocols import sse
from haltline.server.protocols.form import Form


class Rewriter:
    """An ASGI `send`."""

    def __init__(self, form: Form, send: Send) -> None:
        self._form, self._send = form, send
        self._streaming = False
        self._start: Message | None = None
        self._buffer = b""

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = MutableHeaders(scope=message).get("content-type", "")
            self._streaming = kind.startswith("text/event-stream")
            if message["status"] == 200 and not self._streaming and self._form.has_work:
                self._start = message
                return
        elif self._streaming:
            message["body"] = self._stream(message.get("body", b""))
        elif self._start is not None:
            self._buffer += message.get("body", b"")
            if message.get("more_body"):
                return
            message["body"] = sse.dump(self._form.reply(json.loads(self._buffer)))
            MutableHeaders(scope=self._start)["content-length"] = str(len(message["body"]))
            await self._send(self._start)
        await self._send(message)

    def _stream(self, chunk: bytes) -> bytes:
        if not self._form.has_work:
            self._form.passed(chunk)
            return chunk
        return b"".join(map(self._event, sse.split(chunk)))

    def _event(self, raw: bytes) -> bytes:
        if sse.DATA not in raw:
            return raw + sse.END
        event = sse.parse(raw)
        rewritten = b"".join(map(sse.encode, self._form.events(event)))
        return rewritten + raw + sse.END if event is None else rewritten
