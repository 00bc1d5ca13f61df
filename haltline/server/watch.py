"""One live prompt's sessions: feed them, fetch what they ask for, and act on their outcomes."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from haltline.engine.client.prefills import AdmittedPrompt
from haltline.engine.client.reader import ABORTS
from haltline.engine.taps.outputs import Running
from haltline.errors import AbortedError
from haltline.monitor.decision import Decision
from haltline.monitor.frames import Frame
from haltline.monitor.lookout import NO_SEAT, Seat
from haltline.monitor.session import PASSED, Failed, Fetch, Outcome, Question, Release, Session
from haltline.server.source import RequestSource
from haltline.server.telemetry.decisions import decision_of

logger = logging.getLogger(__name__)

_ALL_BUT_THE_END = Release(sys.maxsize)
# The event loop keeps only weak references to tasks.
_background: set[asyncio.Task[Any]] = set()
_Result = TypeVar("_Result")


def in_background(work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)
    return task


@dataclass(slots=True)
class _Choice:
    index: int
    session: Session
    running: Running | None = None
    # Its calm tokens wait there, and are released this far behind its steps.
    seat: Seat | None = None
    lag: float = math.inf
    first_token_at: float | None = None
    # When its first token was released, or dropped.
    held_until: float | None = None
    decided: bool = False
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
        self.sessions = [choice.session for choice in self._choices]
        self.needs = needs = self.sessions[0].needs
        self.follows = needs.steps == math.inf and needs.states and not needs.logits
        self._fetching: dict[tuple[Fetch | Question, int], asyncio.Task[None]] = {}
        self._scoring_seconds: float | None = None
        # Set when a prefill or an opinion has come back.
        self.changed = asyncio.Event()
        # The engine dropped something that the reply was waiting for.
        self.aborted = False

    @property
    def has_news(self) -> bool:
        tasks = self._fetching.values()
        return bool(tasks) and (self.changed.is_set() or not all(task.done() for task in tasks))

    def outcome(self, index: int) -> Outcome:
        """What the hold-back is to do. Shadow mode holds only an ending that will carry scores."""
        choice = self._choices[index]
        if choice.decided:
            return choice.session.outcome if self._enforcing else PASSED
        if not self._enforcing:
            return _ALL_BUT_THE_END if self._exposed else PASSED
        if choice.seat and (marked := choice.seat.marked):
            if choice.held_until is None and marked > choice.lag:
                choice.held_until = time.monotonic()
            return Release(marked - choice.lag)
        outcome = choice.session.outcome
        return outcome if type(outcome) is Release and outcome.upto < math.inf else Release(0)

    @property
    def flowing(self) -> tuple[Seat, float] | None:
        """The seat and the lag of an only choice, once the time of its first release is known."""
        choice = self._choices[0]
        is_timed = choice.held_until is not None or math.isinf(choice.lag)
        return (
            (choice.seat, choice.lag)
            if choice.seat and is_timed and len(self._choices) == 1
            else None
        )

    def start(self) -> None:
        # In shadow mode the extra prefills wait for the first token, so as not to delay it.
        if self._enforcing:
            self._settle(self._choices[0])

    def on_frame(self, frame: Frame, running: Running) -> None:
        choice = self._choices[running.index]
        if choice.running is None:
            choice.running, choice.first_token_at = running, time.monotonic()
            if self.follows and frame.states is not None and not frame.ending:
                width = frame.states.shape[1]
                choice.seat = self.prompt.reader.seat(width, partial(self._feed, choice))
                running.sit(choice.seat.number)
        self._feed(choice, frame)

    def on_output(self, piece: Any, tokens: int) -> None:
        """vLLM hands over a choice's output after its frames. Only this sees a stop string."""
        session, seat = (choice := self._choices[piece.index]).session, choice.seat
        if piece.finish_reason is None and tokens <= max(session.steps, seat.marked if seat else 0):
            return
        if piece.finish_reason is not None:
            self._unseat(choice)
        if piece.finish_reason in ABORTS:
            outcome = self.outcome(piece.index)
            self.aborted |= isinstance(outcome, Release) and outcome != PASSED
        elif piece.finish_reason or not session.is_decided:
            choice.finished = piece.finish_reason is not None
            ending = self.prompt.reader.ending(piece.finish_reason, piece.stop_reason)
            # Frames are due up to here. A halted answer has no ending of its own.
            due = int(min(max(tokens, choice.finished), self.needs.steps))
            if due > session.steps or not session.evidence.ending:
                self._feed(choice, Frame(np.empty(0), due, ending if ending == "cut" else None))
            self._conclude(choice)

    def close(self) -> None:
        """An answer that was delivered still gets its verdict; one that sent nothing needs none."""
        for choice in self._choices:
            self._unseat(choice)
        delivered = all(choice.finished for choice in self._choices) and not self.aborted
        if delivered and not all(choice.reported for choice in self._choices):
            return
        for choice in self._choices:
            # One that was abandoned in mid-stream has passed as far as it got.
            if choice.first_token_at and not self.aborted:
                choice.decided |= all(trial.cleared for trial in choice.session.trials)
            choice.finished = True
            self._conclude(choice)
        for task in self._fetching.values():
            task.cancel()

    def _caught_up(self, choice: _Choice) -> Session:
        """Whoever then gives the session more must settle the choice."""
        if choice.seat and (calm := choice.seat.take()):
            choice.session.take_calm(calm)
        return choice.session

    def _unseat(self, choice: _Choice) -> None:
        if choice.seat is None or choice.running is None:
            return
        if choice.seat.marked:
            self._caught_up(choice).review()
        choice.running.sit(NO_SEAT)
        choice.seat.leave()
        choice.seat = None

    def _feed(self, choice: _Choice, frame: Frame) -> None:
        self._caught_up(choice).feed(frame)
        self._settle(choice)

    def _settle(self, choice: _Choice) -> None:
        session = choice.session
        if not choice.decided:
            # The answer brings its own plain prefill.
            for fetch in session.wanted - {Fetch("plain")}:
                self._start_fetch(fetch, [choice] if fetch.prefill == "answer" else self._choices)
            for question in session.questions:
                if (key := (question, choice.index)) not in self._fetching:
                    self._fetching[key] = in_background(self._ask(question, choice))
            # The first token is awaited, so that every decision has its S_0.
            choice.decided = session.is_decided and bool(session.evidence.margins or session.error)
            if (
                choice.held_until is None
                and choice.first_token_at
                and session.outcome != Release(0)
            ):
                choice.held_until = time.monotonic()
        is_stopped = not isinstance(self.outcome(choice.index), Release)
        if choice.running and is_stopped:
            choice.running.stop()
        if choice.seat and not session.evidence.ending:
            choice.seat.expect(session.steps, None if is_stopped else session.calm)
            choice.lag = session.lag if self._enforcing and not choice.decided else -math.inf
        self._conclude(choice)

    def _conclude(self, choice: _Choice) -> None:
        if not choice.decided or not choice.finished or choice.reported:
            return
        choice.reported, session = True, choice.session
        if session.error:
            logger.error("Monitor error on request %r: %s.", self.request_id, session.error)
        held = 0.0
        if self._enforcing and choice.first_token_at:
            held = (choice.held_until or time.monotonic()) - choice.first_token_at
        self._report(
            decision_of(
                session,
                self.prompt.policy,
                self.request_id,
                choice.index,
                held,
                self._scoring_seconds,
                RequestSource(self.prompt, session.evidence.token_ids),
            )
        )

    def _start_fetch(self, fetch: Fetch, sharing: list[_Choice]) -> None:
        if (key := (fetch, sharing[0].index)) not in self._fetching:
            self._fetching[key] = in_background(self._fetch(fetch, sharing))

    async def _fetch(self, fetch: Fetch, sharing: list[_Choice]) -> None:
        started = time.monotonic()
        result: Frame | Failed
        try:
            result = await self.prompt.fetch(fetch, sharing[0].session.evidence.token_ids)
        except Exception as error:
            result = Failed(f"the {fetch.prefill} prefill failed: {error}")
            is_awaited = any(fetch in choice.session.wanted for choice in sharing)
            self.aborted |= self._enforcing and isinstance(error, AbortedError) and is_awaited
        if fetch.prefill == "probed":
            self._scoring_seconds = time.monotonic() - started
        for choice in sharing if not self.aborted else ():
            self._caught_up(choice).supply(fetch, result)
            self._settle(choice)
        self.changed.set()

    async def _ask(self, question: Question, choice: _Choice) -> None:
        session = choice.session
        answer = session.evidence.token_ids[: question.doubt.end]
        opinion = await self.prompt.opinion(question, answer)
        if not self.aborted:
            self._caught_up(choice).hear(question, opinion)
            self._settle(choice)
        self.changed.set()
