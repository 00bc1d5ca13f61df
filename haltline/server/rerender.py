"""The prompt that a route would send to the engine for another body.

Each protocol has its own way from a request to a prompt, so the request goes through vLLM's own
route as far as the guard, and then its client hangs up.
"""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message, Scope

from haltline.errors import InputError
from haltline.server.history import Json

# While it is set, the guard puts its prompt here and generates nothing.
wanted_prompt: ContextVar[asyncio.Future[Any] | None] = ContextVar("haltline_prompt", default=None)


@dataclass(frozen=True)
class Rerenderer:
    app: ASGIApp
    # As it was before vLLM's app had it.
    scope: Scope
    is_batch: bool
    tokenizer: Any

    async def prompt_for(self, body: Json) -> Any:
        """`body` holds one conversation. Raises InputError if the route refuses it."""
        body = body | {"stream": False, "stream_options": None, "store": False}
        if self.is_batch:
            body["messages"] = [body["messages"]]
        content = await asyncio.to_thread(json.dumps, body)
        unread = [{"type": "http.request", "body": content.encode()}]
        prompt: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await asyncio.shield(prompt)
            return {"type": "http.disconnect"}

        async def discard(_: Message) -> None:
            return

        token = wanted_prompt.set(prompt)
        try:
            await self.app({**self.scope, "state": {**self.scope["state"]}}, receive, discard)
        finally:
            wanted_prompt.reset(token)
            # If this is cancelled, it ends what the route has left waiting.
            if not prompt.done():
                prompt.set_result(None)
        if prompt.result() is None:
            raise InputError("The route refused the conversation.")
        return prompt.result()


async def until_hang_up() -> AsyncGenerator[Any, None]:
    yield await asyncio.Future()
