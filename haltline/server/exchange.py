"""One request's reply, which Haltline can keep alive, or end with an error at any point."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from starlette.datastructures import Headers
from starlette.types import Message, Send

from haltline.server.refusal import RefusalError

# Neither has a place in the answer, so neither takes one of Responses' sequence numbers.
_COMMENT = b": keep-alive\n\n"
_PING = b'event: ping\ndata: {"type": "ping"}\n\n'


class Exchange:
    def __init__(self, path: str, send: Send, on_status: Callable[[int], None]) -> None:
        self._path, self._send, self._on_status = path, send, on_status
        self._started = self._ended = self._silent = False
        self._keeping_alive: asyncio.Task[None] | None = None
        # Only Responses numbers its events.
        self._events, self._counts = 0, path == "/v1/responses"
        self.streaming = False

    def send(self, message: Message) -> Awaitable[None]:
        if self._ended:
            return asyncio.sleep(0)
        if message["type"] == "http.response.start":
            kind = Headers(raw=list(message.get("headers", ()))).get("content-type", "")
            self._started, self.streaming = True, kind.startswith("text/event-stream")
            self._on_status(message["status"])
        else:
            self._ended = not message.get("more_body")
            if self.streaming and (body := message.get("body")):
                self._events += body.count(b"\n\n") if self._counts else 0
                self._silent = False
        return self._send(message)

    def tick(self) -> None:
        """Send a keep-alive if the stream has been silent since the last tick."""
        if self._silent and self._keeping_alive is None:
            # Not awaited, since a client that has stopped reading would hold up all the others.
            self._keeping_alive = asyncio.create_task(self._keep_alive())
        self._silent = self.streaming

    async def _keep_alive(self) -> None:
        if not self._ended:
            body = _PING if self._path == "/v1/messages" else _COMMENT
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        self._keeping_alive = None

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


async def keep_alive(exchanges: Collection[Exchange], seconds: float) -> None:
    """No stream is silent for longer than `seconds`, and none needs a timer of its own."""
    while True:
        await asyncio.sleep(seconds / 2)
        for exchange in exchanges:
            exchange.tick()
