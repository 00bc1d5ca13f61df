"""One request's reply, which Haltline can end with an error at any point."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import Message, Send

from haltline.server.refusal import RefusalError


class Exchange:
    def __init__(self, path: str, send: Send, on_status: Callable[[int], None]) -> None:
        self._path, self._send, self._on_status = path, send, on_status
        self._started = self._ended = False
        self._events = 0
        self.streaming = False

    async def send(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            kind = Headers(raw=list(message.get("headers", ()))).get("content-type", "")
            self._started, self.streaming = True, kind.startswith("text/event-stream")
            self._on_status(message["status"])
        else:
            self._ended = not message.get("more_body")
            if self.streaming:
                self._events += message.get("body", b"").count(b"\n\n")
        await self._send(message)

    async def refuse(self, refusal: RefusalError) -> None:
        """A route that is still at work sees its client hang up, and what it sends is dropped."""
        if self._ended or (self._started and not self.streaming):
            return
        self._ended = True
        self._on_status(refusal.status)
        if self.streaming:
            body = refusal.event(self._path, self._events)
        else:
            response = refusal.response(self._path)
            start = {"status": refusal.status, "headers": response.raw_headers}
            await self._send({"type": "http.response.start", **start})
            body = bytes(response.body)
        await self._send({"type": "http.response.body", "body": body})
