"""Haltline's place in vLLM's app: the outermost middleware of each API process."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import ClassVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from haltline.engine.client.reservations import QueueFullError
from haltline.errors import HaltlineError
from haltline.logs import configure_logging
from haltline.server import inspector, scoring
from haltline.server.access import HEALTH_PATHS, SCORING_PATHS, Access, is_for_clients
from haltline.server.admission import count_choices, read_body, shorten_id_header
from haltline.server.exchange import Exchange
from haltline.server.guard import Call, current_call
from haltline.server.media import check_readable, has_images
from haltline.server.protocols import MONITORED, SWITCHED_OFF, Json, Rewriter
from haltline.server.refusal import RefusalError
from haltline.server.rerender import Rerenderer
from haltline.server.runtime import Runtime
from haltline.server.settings import Settings

logger = logging.getLogger(__name__)


class Haltline:
    # vLLM exits with status 0 after its engine dies, so the command checks this.
    engine_died: ClassVar[bool] = False

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._runtime: Runtime
        self._access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        elif scope["method"] == "OPTIONS" and is_for_clients(_path(scope)):
            # A browser's preflight has no key. /metrics, though, answers any method.
            await self._app(scope, receive, send)
        else:
            await self._http(scope, receive, send)

    async def _http(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _path(scope)
        exchange = Exchange(path, send, partial(self._count, path))
        shorten_id_header(scope)
        self._runtime.exchanges.add(exchange)
        try:
            with ExitStack() as held:
                receive, call = await self._admit(Request(scope, receive), receive, held)
                await self._serve(call, scope, receive, exchange.send)
        except RefusalError as refusal:
            await exchange.refuse(refusal)
        except ClientDisconnect:
            return
        except Exception:
            # vLLM's Responses stream would just break off.
            if exchange.streaming:
                await exchange.refuse(RefusalError(503, "This response could not be finished."))
            raise
        finally:
            self._runtime.exchanges.remove(exchange)

    def _count(self, path: str, status: int) -> None:
        """By status, so that no route has to count its own refusals."""
        metrics = self._runtime.metrics
        if path in MONITORED:
            metrics.count_status("generate", status)
        elif path not in HEALTH_PATHS:
            metrics.count_status("score" if path in SCORING_PATHS else "other", status)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """uvicorn listens only after start-up, so no request arrives before the self-test."""
        app = scope["app"]
        settings: Settings = app.state.args.haltline
        configure_logging()
        self._access = Access(settings.api_keys, settings.score_api_keys)
        try:
            self._runtime = app.state.haltline = Runtime(app.state, settings)
            await self._runtime.start()
        except Exception as error:
            if not isinstance(error, HaltlineError):
                logger.exception("The monitor could not start.")
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"haltline: {error}"})
            return
        app.include_router(scoring.router)
        if settings.expose_scores:
            app.include_router(inspector.router)
        try:
            await self._app(scope, receive, send)
        finally:
            self._runtime.stop()
            Haltline.engine_died = self._runtime.guard.reader.engine.errored and (
                not self._runtime.draining
            )

    async def _admit(
        self, request: Request, receive: Receive, held: ExitStack
    ) -> tuple[Receive, Call]:
        runtime, path = self._runtime, _path(request.scope)
        policy = self._access.policy_for(path, request.headers, runtime.guard.policy)
        request.state.haltline_policy = policy
        if runtime.draining and (path in HEALTH_PATHS or request.method == "POST"):
            raise RefusalError(503, "The server is shutting down.")
        if policy.enforcing and path.startswith(SWITCHED_OFF):
            raise RefusalError(
                403, "The safety monitor does not cover this route, so it is switched off."
            )
        call = Call(policy, {}, covered=False, shares_cache=runtime.settings.share_prefix_cache)
        if request.method in ("GET", "HEAD"):
            return receive, call
        content, body = await read_body(request, runtime.settings.limits)
        if path not in MONITORED:
            return _replaying(content, receive), call
        if policy.enforcing:
            _check_monitorable(body, runtime.settings.allow_images)
        replay = _replaying(content, receive)
        places = count_choices(path, body, runtime.reservations.capacity)
        try:
            held.enter_context(runtime.reservations.reserve(places))
        except QueueFullError as error:
            raise RefusalError(503, str(error)) from error
        if runtime.settings.allow_images and has_images(body):
            runtime.metrics.count_images(policy.tenant)
        call.body, call.covered = body, not body.get("use_beam_search")
        call.raw = path == "/v1/completions" or (path == "/invocations" and "messages" not in body)
        call.batch, call.exposed = path.endswith("/batch"), runtime.settings.expose_scores
        call.explained = call.exposed and inspector.HEADER in request.headers
        call.ask = runtime.guard.panel.for_request(policy)
        # Keys and values that come from another server are those of the prompt as it was sent.
        if not call.raw and not body.get("kv_transfer_params"):
            scope = {**request.scope, "state": {**request.scope["state"]}}
            call.renderer = Rerenderer(self._app, scope, call.batch, runtime.chat.tokenizer)
        return replay, call

    async def _serve(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        if call.covered:
            send = Rewriter(MONITORED[_path(scope)](call), send)
        token = current_call.set(call)
        try:
            await self._app(scope, receive, send)
        finally:
            current_call.reset(token)


def _check_monitorable(body: Json, images: bool) -> None:
    for option, reason in (
        ("use_beam_search", "Beam search restarts at every token, so it cannot be monitored."),
        ("background", "A background response has no way to report a halt, so it is off."),
    ):
        if body.get(option):
            raise RefusalError(400, reason, option)
    check_readable(body, images)


def _path(scope: Scope) -> str:
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _replaying(content: bytes, receive: Receive) -> Receive:
    pending = [{"type": "http.request", "body": content, "more_body": False}]

    async def replay() -> Message:
        return pending.pop() if pending else await receive()

    return replay
