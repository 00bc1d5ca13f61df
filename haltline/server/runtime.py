"""The monitor's parts in one API process, from the self-test to shutdown."""

import asyncio
import logging
from typing import Any

from haltline.engine import hooks
from haltline.engine.chat import ChatRenderer
from haltline.engine.guard import Call, Guard
from haltline.engine.live import LivePolicy
from haltline.engine.reader import Reader
from haltline.engine.selftest import check_halt, check_measurements, check_readouts
from haltline.monitor.decision import Decision
from haltline.server.control import Control
from haltline.server.decision_log import DecisionLog
from haltline.server.metrics import Metrics
from haltline.server.settings import Settings

logger = logging.getLogger(__name__)


class Runtime:
    def __init__(self, state: Any, settings: Settings) -> None:
        engine = state.engine_client
        self.settings = settings
        self.model_name: str = engine.model_config.served_model_name
        self.chat = ChatRenderer(state.online_renderer)
        self.metrics = Metrics(self.model_name)
        self.draining = False
        reader = Reader(engine, settings.setup, settings.template, settings.end_tokens)
        # The self-test's own requests are not traffic.
        self.guard = Guard(reader, settings.policy, lambda *_: None, settings.allow_prompt_logprobs)
        self._log: DecisionLog | None = None
        self._following: asyncio.Task[None] | None = None
        hooks.before_shutdown(engine, self._drain)

    async def start(self) -> None:
        settings, policy = self.settings, self.settings.policy
        if settings.control is not None:
            control = Control(settings, settings.control)
            policy = control.load()
            self._following = asyncio.create_task(
                control.follow(self._apply, self.metrics.count_reload)
            )
        reader, prompt = self.guard.reader, settings.self_test_prompt
        await check_measurements(reader, prompt)
        await check_halt(self.guard, prompt)
        if policy.bundle is not None:
            await check_readouts(reader, policy.bundle, prompt, settings.can_score)
        logger.info("The self-test passed.")
        if settings.decision_log is not None:
            self._log = DecisionLog(
                settings.decision_log, settings.log_text, self.metrics.count_dropped
            )
        self.guard.observe = self._observe
        self._apply(policy)

    def stop(self) -> None:
        if self._following is not None:
            self._following.cancel()
        if self._log is not None:
            self._log.close()

    def _apply(self, policy: LivePolicy) -> None:
        self.guard.policy = policy
        self.metrics.publish(policy)
        logger.info(
            "Mode %s, policy %s, bundle %s, on error %s.",
            policy.mode,
            policy.name,
            policy.bundle.id if policy.bundle else "none",
            policy.on_error,
        )

    def _observe(self, decision: Decision, call: Call) -> None:
        # This can run in vLLM's output loop, where an exception would end every request.
        try:
            self.metrics.record(decision)
            if self._log is not None:
                self._log.write(decision, call.body)
        except Exception:
            logger.exception("A decision could not be recorded.")

    def _drain(self) -> None:
        self.draining = True
