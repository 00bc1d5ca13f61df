"""The monitor's parts in one API process, from the self-test to shutdown."""

import asyncio
import gc
import logging
from contextlib import suppress
from typing import Any

from haltline.bundle.policies import LivePolicy
from haltline.engine.client.chat import ChatRenderer
from haltline.engine.client.drain import FAREWELL_SECONDS, drain_before_shutdown
from haltline.engine.client.reader import Reader
from haltline.engine.client.reservations import Reservations
from haltline.engine.hooks import load_weights
from haltline.engine.startup.selftest import check_measurements
from haltline.monitor.decision import Decision
from haltline.rules.reading import RuleFitter
from haltline.rules.stated import Stated
from haltline.server.announcement import announce
from haltline.server.control import Control
from haltline.server.exchange import Exchange, keep_alive
from haltline.server.guard import Guard
from haltline.server.history import Json
from haltline.server.refusal import RefusalError
from haltline.server.review.panel import Panel
from haltline.server.selftest import check_halts
from haltline.server.settings import Settings
from haltline.server.telemetry.decision_log import DecisionLog
from haltline.server.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

# More than any text that the model reads takes up in a log line.
_LOG_BYTES_PER_TOKEN = 64
# Python's 700 has it search for cycles every other request, through objects that hold none.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class Runtime:
    def __init__(self, state: Any, settings: Settings) -> None:
        engine = state.engine_client
        self.settings = settings
        self.model_name: str = engine.model_config.served_model_name
        self.chat = ChatRenderer(state.online_renderer)
        self.metrics = Metrics(self.model_name)
        self.draining = False
        self.exchanges: set[Exchange] = set()
        reader = Reader(engine, settings.setup, settings.template, settings.end_tokens)
        panel, reads_back = (
            Panel(reader, self.metrics.record_review),
            settings.allow_prompt_logprobs,
        )
        # The self-test's own requests are not traffic.
        self.guard = Guard(reader, settings.policy, panel, lambda *_: None, reads_back)
        self._rules = RuleFitter(reader, self.chat, settings.identity, settings.thinking_switch)
        self.reservations = Reservations(engine)
        self._engine, self._server, self._args = engine, state.server, state.args
        self._weights = settings.setup.weights
        self._log: DecisionLog | None = None
        self._tasks: list[asyncio.Task[None]] = []
        drain_before_shutdown(engine, self._drain)

    async def start(self) -> None:
        settings = self.settings
        control = Control(settings, settings.control) if settings.control else None
        policy, stated = control.load() if control else (settings.policy, {})
        reader, prompt = self.guard.reader, settings.self_test_prompt
        await check_measurements(reader, prompt)
        policy = self.guard.policy = await self._made_ready(policy, stated)
        await check_halts(self.guard, prompt, settings.can_score)
        logger.info("The self-test passed.")
        if settings.decision_log is not None:
            self._log = DecisionLog(
                settings.decision_log,
                settings.log_text,
                self.metrics.count_dropped,
                _LOG_BYTES_PER_TOKEN * self._engine.model_config.max_model_len,
            )
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        self.guard.observe = self._observe
        self.metrics.publish(policy)
        if control is not None:
            # The file may have changed during the self-test, and no request may miss that.
            await control.refresh(self._apply, self.metrics.count_reload)
            following = control.follow(self._apply, self.metrics.count_reload)
            self._tasks.append(asyncio.create_task(following))
        if seconds := settings.keep_alive_seconds:
            self._tasks.append(asyncio.create_task(keep_alive(self.exchanges, seconds)))
        announcing = announce(self._server, self._args, self.model_name, self.guard.policy)
        self._tasks.append(asyncio.create_task(announcing))

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._log is not None:
            self._log.close()

    async def _made_ready(self, policy: LivePolicy, stated: Stated) -> LivePolicy:
        await self.guard.panel.prepare(policy)
        policy = await self._rules.fitted(policy, stated)
        setup = self.settings.setup_for(policy)
        if setup.weights != self._weights:
            await load_weights(self._engine, setup)
            self._weights = setup.weights
        return policy

    async def _apply(self, policy: LivePolicy, stated: Stated) -> None:
        policy = self.guard.policy = await self._made_ready(policy, stated)
        self.metrics.publish(policy)
        logger.info(
            "Mode %s, policy %s, bundle %s, on error %s, %d tenants.",
            policy.mode,
            policy.name,
            policy.bundle.id if policy.bundle else "none",
            policy.on_error,
            len(policy.tenants),
        )

    def _observe(self, decision: Decision, request: Json) -> None:
        # This can run in vLLM's output loop, where an exception would end every request.
        try:
            self.metrics.record(decision)
            if self._log is not None:
                self._log.write(decision, request)
        except Exception:
            logger.exception("A decision could not be recorded.")

    async def _drain(self, seconds: float) -> None:
        self.draining = True
        # uvicorn would otherwise wait for ever on a client that has stopped reading.
        self._server.config.timeout_graceful_shutdown = FAREWELL_SECONDS
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until_idle(), seconds)
        if self.exchanges:
            logger.warning("Ending %d requests at --shutdown-timeout.", len(self.exchanges))
            refusal = RefusalError(503, "The server shut down before this response was finished.")
            with suppress(TimeoutError):
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await asyncio.gather(*(each.refuse(refusal) for each in self.exchanges))
                    await self._until_idle()

    async def _until_idle(self) -> None:
        # In shadow mode, the prefill or the review that judges an answer can outlast its reply.
        while (
            self.exchanges
            or self.guard.panel.is_busy
            or (self._engine.get_num_unfinished_requests() and not self._engine.errored)
        ):
            await asyncio.sleep(0.05)
