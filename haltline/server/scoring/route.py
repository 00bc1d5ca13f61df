"""What the scoring routes share: errors in OpenAI's shape, and an end when the client hangs up."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from haltline.errors import InputError
from haltline.server.refusal import RefusalError

MEANING = (
    "The score measures harmful intent in the prompt. It does not predict whether an attack "
    "will succeed, so a low score does not mean that the model will refuse."
)

# What a chat reply's `monitor` says of a halt.
Told = dict[str, str | int | None]

_CLIENT_CLOSED_REQUEST = 499


class ScoringRequest(BaseModel):
    policy: Literal["aap"] | None = None
    # Kept in the decision log.
    user: Any = None


class ScoringRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def refusing(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                problem = error.errors()[0]
                field = next((p for p in problem["loc"][1:] if isinstance(p, str)), None)
                cause = "it is empty" if "pattern" in problem["type"] else problem["msg"]
                return RefusalError(400, f"{field or 'The body'}: {cause}.", field).response()
            except HTTPException as error:
                # FastAPI's own, for a body that is not text.
                return RefusalError(error.status_code, f"{error.detail}.").response()
            except InputError as error:
                return RefusalError(400, str(error)).response()
            except RefusalError as refusal:
                return refusal.response()

        async def until_hang_up(request: Request) -> Response:
            # Once the body is read, the only message left to receive is the disconnect.
            await request.body()
            reply = asyncio.create_task(refusing(request))
            hang_up = asyncio.ensure_future(request.receive())
            try:
                await asyncio.wait([reply, hang_up], return_when=asyncio.FIRST_COMPLETED)
                return reply.result() if reply.done() else Response(None, _CLIENT_CLOSED_REQUEST)
            finally:
                reply.cancel()
                hang_up.cancel()

        return until_hang_up
