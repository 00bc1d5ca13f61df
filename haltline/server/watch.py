"""One live prompt's sessions: feed them, fetch their prefills, and act on their outcomes."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from haltline.engine.client.prefills import AdmittedPrompt
from haltline.engine.client.reader import ABORTS
from haltline.engine.hooks import Stop
from haltline.errors import AbortedError
from haltline.monitor.decision import Decision
from haltline.monitor.frames import Frame
from haltline.monitor.session import PASSED, Failed, Fetch, Outcome, Release, Session
from haltline.server.telemetry.decisions import decision_of

logger = logging.getLogger(__name__)

_ALL_BUT_THE_END = Release(sys.maxsize)
# The event loop keeps only weak references to tasks.
_background: set[asyncio.Task[None]] = set()


@dataclass
class _Choice:
    index: int
    session: Session
    stop: Stop | None = None
    first_token_at: float | None = None
    # From the first token to the verdict; None until that has been acted on.
    held_seconds: float | None = None
    finished: bool = False
    reported: bool = False


class Watch:
    def __init__(
        self,
        prompt: AdmittedPrompt,
        request_id: str,
        choices: int,
        report: Callable[[Decision], None],
        exposed: bool,
    ) -> None:
        self.prompt, self.request_id = prompt, request_id
        self._report, self._exposed, self._enforcing = report, exposed, prompt.policy.enforcing
        self._choices = [_Choice(index, prompt.session()) for index in range(choices)]
        self.needs = self._choices[0].session.needs
        self._fetching: dict[Fetch, asyncio.Task[None]] = {}
        self._scoring_seconds: float | None = None
        # Set when a prefill has come back.
        self.changed = asyncio.Event()
        # The engine dropped something that the reply was waiting for.
        self.aborted = False

    @property
    def has_news(self) -> bool:
        return self.changed.is_set() or any(not task.done() for task in self._fetching.values())

    def outcome(self, index: int) -> Outcome:
        """What the hold-back is to do. Shadow mode holds only an ending that will carry scores."""
        choice = self._choices[index]
        if choice.held_seconds is not None:
            return choice.session.outcome if self._enforcing else PASSED
        if not self._enforcing:
            return _ALL_BUT_THE_END if self._exposed else PASSED
        return Release(0) if choice.session.is_decided else choice.session.outcome

    def start(self) -> None:
        # In shadow mode the extra prefills wait for the first token, so as not to delay it.
        if self._enforcing:
            self._settle(self._choices[0])

    def on_frame(self, frame: Frame, index: int, stop: Stop) -> None:
        choice = self._choices[index]
        choice.stop, choice.first_token_at = stop, choice.first_token_at or time.monotonic()
        choice.session.feed(frame)
        self._settle(choice)

    def on_output(self, piece: Any, tokens: int) -> None:
        """vLLM hands over a choice's output after its frames. Only this sees a stop string."""
        choice, session = self._choices[piece.index], self._choices[piece.index].session
        if piece.finish_reason in ABORTS:
            outcome = self.outcome(piece.index)
            self.aborted |= isinstance(outcome, Release) and outcome != PASSED
        elif piece.finish_reason or not session.is_decided:
            choice.finished = piece.finish_reason is not None
            ending = self.prompt.reader.ending(piece.finish_reason, piece.stop_reason)
            # Frames are due up to here. A halted answer has no ending of its own.
            due = int(min(max(tokens, choice.finished), self.needs.steps))
            session.feed(Frame(np.empty(0), due, ending if ending == "cut" else None))
            self._settle(choice)

    def close(self) -> None:
        """An answer that was delivered still gets its verdict; an abandoned one needs none."""
        delivered = all(choice.finished for choice in self._choices) and not self.aborted
        if delivered and not all(choice.reported for choice in self._choices):
            return
        for choice in self._choices:
            choice.finished = True
            self._conclude(choice)
        for task in self._fetching.values():
            task.cancel()

    def _settle(self, choice: _Choice) -> None:
        session = choice.session
        if choice.held_seconds is None:
            # Choices share these, and the answer brings its own plain prefill.
            for fetch in session.wanted - {Fetch("plain"), *self._fetching}:
                task = self._fetching[fetch] = asyncio.create_task(self._fetch(fetch))
                _background.add(task)
                task.add_done_callback(_background.discard)
            # The first token is awaited, so that every decision has its S_0.
            if session.is_decided and (session.evidence.margins or session.error):
                choice.held_seconds = time.monotonic() - (choice.first_token_at or math.inf)
        if choice.stop and not isinstance(self.outcome(choice.index), Release):
            choice.stop()
        self._conclude(choice)

    def _conclude(self, choice: _Choice) -> None:
        if choice.held_seconds is None or not choice.finished or choice.reported:
            return
        choice.reported, session = True, choice.session
        if session.error:
            logger.error("Monitor error on request %r: %s.", self.request_id, session.error)
        held = max(0.0, choice.held_seconds) if self._enforcing else 0.0
        self._report(
            decision_of(
                session,
                self.prompt.policy,
                self.request_id,
                choice.index,
                held,
                self._scoring_seconds,
            )
        )

    async def _fetch(self, fetch: Fetch) -> None:
        started = time.monotonic()
        result: Frame | Failed
        try:
            result = await self.prompt.fetch(fetch)
        except Exception as error:
            result = Failed(f"scoring the prompt failed: {error}")
            self.aborted |= (
                self._enforcing and isinstance(error, AbortedError) and self._awaits(fetch)
            )
        if fetch.prefill == "probed":
            self._scoring_seconds = time.monotonic() - started
        for choice in self._choices if not self.aborted else ():
            choice.session.supply(fetch, result)
            self._settle(choice)
        self.changed.set()

    def _awaits(self, fetch: Fetch) -> bool:
        return any(fetch in choice.session.wanted for choice in self._choices)
