"""Apply a protocol's form to a reply on its way out."""

import json

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from haltline.server.protocols.form import Form, Json

_DATA = b"data: "
_DONE = b"[DONE]"


class Rewriter:
    """An ASGI `send`. vLLM hands over whole server-sent events, so none is ever split."""

    def __init__(self, form: Form, send: Send) -> None:
        self._form, self._send = form, send
        self._streaming = False
        self._start: Message | None = None
        self._buffer = b""
        self._first: bytes | None = None
        self._sent = 0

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
            message["body"] = _dump(self._form.reply(json.loads(self._buffer)))
            MutableHeaders(scope=self._start)["content-length"] = str(len(message["body"]))
            await self._send(self._start)
        await self._send(message)

    def _stream(self, chunk: bytes) -> bytes:
        if not self._form.has_work:
            if _DATA in chunk:
                self._first = self._first or chunk.partition(b"\n\n")[0]
                self._sent += chunk.count(b"\n\n")
            return chunk
        return b"".join(self._event(event) for event in chunk.split(b"\n\n") if event)

    def _event(self, raw: bytes) -> bytes:
        if _DATA not in raw:
            return raw + b"\n\n"
        self._first = self._first or raw
        event = _parse(raw)
        events = self._form.events(event, _parse(self._first), self._sent)
        self._sent += len(events)
        named = raw.startswith(b"event:")
        encoded = [
            (f"event: {each['type']}\n".encode() if named else b"") + _DATA + _dump(each)
            for each in events
        ]
        return b"".join(each + b"\n\n" for each in (encoded if event else [*encoded, raw]))


def _parse(raw: bytes) -> Json | None:
    data = raw.partition(_DATA)[2]
    return None if data.strip() == _DONE else dict(json.loads(data))


def _dump(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
