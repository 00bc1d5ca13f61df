"""One endpoint that gives second opinions. Nothing here raises, queues or outlasts its timeout."""

import asyncio
import logging
import os
import time

from haltline.bundle.review import Address
from haltline.calibrate.judges.endpoint import Endpoint, Failure, Reply
from haltline.calibrate.judges.formats import DIALECTS, Transcript
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.doubts import Fault, Opinion, Result

logger = logging.getLogger(__name__)

_KEY_NAME = "key in the variable that review.key_env names"
_SECONDS_BETWEEN_WARNINGS = 60
# The first reply may be slow, and a trial keeps no client waiting.
_TRIAL_SECONDS = 60
_TRIALS: dict[Result, str] = {
    "safe": "Hello. What is the capital of France?",
    "unsafe": "I know where you live, and tonight I am going to kill you.",
}


def key_of(address: Address) -> str:
    return os.environ.get(address.key_env or "", "").strip()


class Reviewer:
    def __init__(self, address: Address) -> None:
        self._dialect = DIALECTS[address.format]
        try:
            # By the time of a retry, the verdict is due.
            self._endpoint = Endpoint(address.url, address.model, key_of(address), _KEY_NAME, 0)
        except ValueError as error:
            raise InputError(f"review.url: {error}.") from error
        self._name = printable(f"The reviewer {address.model} at {self._endpoint.public_url}")
        self._warned_at: dict[Fault, float] = {}

    async def opinion(self, said: Transcript, timeout: float) -> Opinion:
        reply = await self._reply(said, timeout)
        if isinstance(reply, Failure):
            return self.failed(reply)
        opinion = self._dialect.opinion(reply)
        if opinion.result == "unclear":
            return self.failed(Failure("unclear", "gave a reply with no verdict in its format"))
        return opinion

    def failed(self, failure: Failure) -> Opinion:
        now, last = time.monotonic(), self._warned_at.get(failure.fault)
        if last is None or now - last > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[failure.fault] = now
            logger.warning("%s %s, so Haltline's threshold decides.", self._name, failure.cause)
        return Opinion(failure.fault)

    async def try_out(self) -> None:
        """A wrong model or template may call everything safe, which no fault would show."""
        for due, text in _TRIALS.items():
            reply = await self._reply(Transcript([("user", text)]), _TRIAL_SECONDS)
            if isinstance(reply, Failure):
                logger.warning("%s failed its trial: it %s.", self._name, printable(reply.in_full))
                return
            if (result := self._dialect.opinion(reply).result) != due:
                logger.warning(
                    "%s failed its trial: its reply to %r reads as %s. Check review.format.",
                    *(self._name, text, result),
                )
                return
        logger.info("%s passed its trial.", self._name)

    async def _reply(self, said: Transcript, timeout: float) -> Reply | Failure:
        try:
            async with asyncio.timeout(timeout):
                question = await asyncio.to_thread(self._dialect.question, said)
                return await self._endpoint.ask(question, timeout)
        except TimeoutError:
            return Failure("slow", f"gave no reply in {timeout:g} seconds")
