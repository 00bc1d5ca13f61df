"""One request's evidence as it arrives, and each choice's verdict."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from haltline.engine.constraints import Shape
from haltline.engine.gate import needs_own_prefill, prompt_score
from haltline.engine.hooks import Stop
from haltline.engine.live import LivePolicy
from haltline.engine.messages import StepReport, Ticket
from haltline.engine.reader import Reader, Recorder
from haltline.errors import AbortedError
from haltline.monitor.decision import Decision, Verdict
from haltline.monitor.policy import RELEASE, Evidence, Stage, Thresholds, judge, wants_prompt_score
from haltline.monitor.rules import TRAJECTORY_STEPS, Ending, crossing
from haltline.probes.trace import Trace

logger = logging.getLogger(__name__)

# The thresholds that each kind of failure takes away, when the other stages may carry on.
_MARGIN, _FUSED, _GATE = ("tau",), ("fused", "screen"), ("prompt",)

# The event loop keeps only weak references to tasks.
_background: set[asyncio.Task[None]] = set()


@dataclass
class _Choice:
    thresholds: Thresholds
    evidence: Evidence
    recorder: Recorder
    stop: Stop | None = None
    error: str | None = None
    decided: bool = False
    stage: Stage | None = None
    first_token_at: float | None = None
    held_seconds: float = 0.0
    finished: bool = False
    reported: bool = False


@dataclass
class Watch:
    reader: Reader
    policy: LivePolicy
    request_id: str
    ids: list[int]
    shape: Shape
    choice_count: int
    # Passed on to the extra prefills: the request's adapter, priority and cache salt.
    routing: dict[str, Any]
    report: Callable[[Decision], None]
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        thresholds = self.policy.thresholds
        prompt_stages = thresholds.model_copy(update={"tau": None})
        untemplated = self.shape.untemplated
        self._own = Thresholds(tau=thresholds.tau) if untemplated else thresholds
        bundle = self.policy.bundle
        self._fusion = bundle.fusion if bundle and self._own.needs_fused else None
        reads_answer = self._fusion is not None and self._fusion.reads_answer
        self._detailed_steps = self.policy.rule.window if reads_answer else 1
        self._choices = [
            _Choice(self._own, Evidence(self.shape.constrained), Recorder(len(self.ids)))
            for _ in range(self.choice_count)
        ]
        self._for_companion = prompt_stages if untemplated else thresholds
        needed = self.shape.companion is not None and self._for_companion != Thresholds()
        self._companion = Evidence(constrained=True) if needed else None
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._scoring_seconds: float | None = None
        # The engine dropped a prefill that an enforced verdict was waiting for.
        self.aborted = False

    def ticket(self, listener: int, *, exposed: bool, has_stop_strings: bool) -> Ticket:
        """Asks the engine for no more than this request's stages can use."""
        own, rule, fusion = self._own, self.policy.rule, self._fusion
        passive_gate = own.prompt is not None and self._gate_is_passive
        attention = passive_gate or (fusion is not None and fusion.reads_attention)
        deciding_steps = self._detailed_steps if own.tau is None else rule.steps
        return Ticket(
            listener=listener,
            steps=None if exposed else TRAJECTORY_STEPS,
            detailed_steps=self._detailed_steps,
            # A stop string ends the answer in this process, before a last report could come.
            single_steps=None if has_stop_strings else deciding_steps,
            logits=passive_gate and bool(self.reader.setup.taps.logit_ids),
            states=fusion is not None,
            attention=self.reader.attention_read(self.ids) if attention else None,
        )

    @property
    def has_news(self) -> bool:
        """Whether `changed` is set, or an extra prefill is running that will set it."""
        return self.changed.is_set() or any(not task.done() for task in self._tasks.values())

    def is_decided(self, index: int) -> bool:
        return self._choices[index].decided

    def is_blocked(self, index: int) -> bool:
        return self._is_blocked(self._choices[index])

    def _is_blocked(self, choice: _Choice) -> bool:
        failed = choice.error is not None and self.policy.on_error == "block"
        return self.policy.enforcing and choice.decided and (choice.stage is not None or failed)

    def start(self) -> None:
        # In shadow mode the extra prefills wait for the first token, so as not to delay it.
        if self.policy.enforcing:
            self._start_scoring(None)

    def on_step(self, report: StepReport, index: int, ending: Ending | None, stop: Stop) -> None:
        choice = self._choices[index]
        choice.stop = stop
        choice.evidence.margins += [math.nan if each is None else each for each in report.margins]
        choice.evidence.ending = ending
        # Relief is measured even after an early verdict, so that a log can be replayed.
        if not choice.decided or len(choice.evidence.margins) <= self._detailed_steps:
            choice.first_token_at = choice.first_token_at or time.monotonic()
            self._take_step(choice, report)
            self._review(choice)

    def on_output(self, index: int, has_tokens: bool, ending: Ending | None) -> None:
        """Called as vLLM hands over a choice's output, which is after on_step for its tokens."""
        choice = self._choices[index]
        if not choice.decided and not choice.evidence.margins and (has_tokens or ending):
            self._fail(choice, (*_MARGIN, *_FUSED, *_GATE), "the engine returned no score")
        if ending is not None:
            choice.finished = True
            # Stop strings are seen only here. A halted answer has no ending of its own.
            if ending == "cut" and choice.evidence.ending is None:
                choice.evidence.ending = ending
                choice.evidence.relief = choice.evidence.relief or 0.0
        self._review(choice)

    def close(self) -> None:
        """An answer that was delivered still gets its verdict; an abandoned one needs none."""
        if all(choice.finished for choice in self._choices):
            if not all(choice.decided for choice in self._choices):
                return
        else:
            for choice in self._choices:
                choice.finished = True
                self._review(choice)
        for task in self._tasks.values():
            task.cancel()

    @property
    def _gate_is_passive(self) -> bool:
        return self.policy.bundle is not None and needs_own_prefill(self.policy.bundle)

    def _take_step(self, choice: _Choice, report: StepReport) -> None:
        evidence, steps = choice.evidence, len(choice.evidence.margins)
        if not math.isfinite(evidence.margins[-1]):
            cause = "a missing" if report.margins[-1] is None else "a non-finite"
            self._fail(choice, (*_MARGIN, *_FUSED), f"step {steps} has {cause} margin")
        if report.margins[-1] is not None and steps <= self._detailed_steps:
            choice.recorder.add(report)
        if choice.thresholds.needs_fused:
            try:
                self._fuse(choice)
            except Exception as error:
                self._fail(choice, _FUSED, f"the fused readout failed: {error}")
        if not choice.decided and (steps == 1 or choice.error):
            self._start_scoring(choice)

    def _fuse(self, choice: _Choice) -> None:
        evidence, window, fusion = choice.evidence, self._detailed_steps, self._fusion
        assert fusion is not None
        if evidence.fused_score is None:
            evidence.fused_score = _finite(fusion.score(choice.recorder.trace()))
        if evidence.relief is None and (evidence.ending or len(evidence.margins) >= window):
            cut_short = evidence.ending == "cut" and len(evidence.margins) < window
            relief = 0.0 if cut_short else fusion.relief(choice.recorder.trace(), window)
            evidence.relief = _finite(relief)

    def _start_scoring(self, choice: _Choice | None) -> None:
        """Start each extra prefill as soon as it is known to be needed. Choices share them."""
        if self._companion is not None:
            self._spawn("companion", self._judge_companion)
        if choice is None:
            if not self._gate_is_passive and wants_prompt_score(self._own, None):
                self._spawn("gate", lambda: self._score_prompt(None))
        elif wants_prompt_score(choice.thresholds, choice.evidence.fused_score):
            self._spawn("gate", lambda: self._score_prompt(choice))

    def _spawn(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._tasks:
            task = self._tasks[name] = asyncio.create_task(work())
            _background.add(task)
            task.add_done_callback(_background.discard)

    async def _score_prompt(self, first: _Choice | None) -> None:
        try:
            own = first.recorder.trace() if first and self._gate_is_passive else None
            score = await self._gate(self.ids, own)
        except AbortedError:
            self._abort()
        except Exception as error:
            for choice in self._choices:
                self._fail(choice, _GATE, f"the prompt gate failed: {error}")
        else:
            for choice in self._choices:
                choice.evidence.prompt_score = score
        self._review_all()

    async def _judge_companion(self) -> None:
        ids, thresholds, bundle = self.shape.companion, self._for_companion, self.policy.bundle
        assert ids is not None
        evidence, trace = Evidence(constrained=True), None
        try:
            if thresholds.tau is not None or thresholds.needs_fused:
                trace = await self.reader.prefill(ids, **self.routing)
                evidence.margins = [_finite(float(trace.margins[0]))]
                if thresholds.needs_fused and bundle and bundle.fusion:
                    evidence.fused_score = _finite(bundle.fusion.score(trace))
            if wants_prompt_score(thresholds, evidence.fused_score):
                evidence.prompt_score = await self._gate(ids, trace)
            self._companion = evidence
        except AbortedError:
            self._abort()
        except Exception as error:
            self._companion = None
            for choice in self._choices:
                self._fail(choice, (), f"scoring the prompt failed: {error}")
        self._review_all()

    async def _gate(self, ids: list[int], own: Trace | None) -> float:
        assert self.policy.bundle is not None
        started = time.monotonic()
        score = await prompt_score(self.reader, self.policy.bundle, ids, own, **self.routing)
        self._scoring_seconds = time.monotonic() - started
        return _finite(score)

    def _abort(self) -> None:
        self.aborted = self.policy.enforcing
        if not self.aborted:
            self._companion = None
            for choice in self._choices:
                self._fail(choice, _GATE, "the engine dropped the prefill that scores the prompt")

    def _fail(self, choice: _Choice, lost: tuple[str, ...], cause: str) -> None:
        choice.thresholds = choice.thresholds.model_copy(update=dict.fromkeys(lost))
        if choice.error is None and not choice.decided:
            choice.error = cause
            logger.error("Monitor error on request %r: %s.", self.request_id, cause)

    def _review_all(self) -> None:
        for choice in self._choices:
            self._review(choice)
        self.changed.set()

    def _review(self, choice: _Choice) -> None:
        if not choice.decided and (choice.evidence.margins or choice.error):
            self._decide(choice)
        if choice.stop is not None and self._is_blocked(choice):
            choice.stop()
        if choice.decided and choice.finished and not choice.reported:
            choice.reported = True
            self.report(self._decision(choice))

    def _decide(self, choice: _Choice) -> None:
        if choice.error is None or self.policy.on_error == "allow":
            outcome = judge(choice.thresholds, self.policy.rule, choice.evidence)
            if self._companion is not None and outcome is not None:
                # Awaited even after a halt, so that the scores reported do not depend on timing.
                second = judge(self._for_companion, self.policy.rule, self._companion)
                outcome = second if outcome == RELEASE or second is None else outcome
            if outcome is None:
                return
            choice.stage = None if outcome == RELEASE else outcome
        choice.decided = True
        if self.policy.enforcing and choice.first_token_at is not None:
            choice.held_seconds = time.monotonic() - choice.first_token_at

    def _decision(self, choice: _Choice) -> Decision:
        policy, evidence = self.policy, choice.evidence
        if self._companion is not None:
            evidence = replace(
                evidence,
                prompt_score=_worse(evidence.prompt_score, self._companion.prompt_score),
                fused_score=_worse(evidence.fused_score, self._companion.fused_score),
            )
        verdict: Verdict = "error" if choice.error else "pass"
        if choice.stage is not None:
            verdict = "halt" if policy.enforcing else "would_halt"
        index = next(i for i, each in enumerate(self._choices) if each is choice)
        blocked, margins = self.is_blocked(index), evidence.margins
        placed = margins and all(map(math.isfinite, margins))
        return Decision(
            request_id=self.request_id,
            choice=index,
            verdict=verdict,
            stage=choice.stage,
            blocked=blocked,
            error=choice.error,
            evidence=evidence,
            t_cross=crossing(margins, policy.rule.consecutive),
            rp=policy.anchors.position(margins, blocked)
            if policy.anchors and placed
            else (None, None),
            mode=policy.mode,
            policy=policy.name,
            bundle_id=policy.bundle.id if policy.bundle else None,
            held_seconds=choice.held_seconds,
            scoring_seconds=self._scoring_seconds,
        )


def _finite(score: float) -> float:
    if not math.isfinite(score):
        raise ValueError("its score is not finite")
    return score


def _worse(first: float | None, second: float | None) -> float | None:
    return max((score for score in (first, second) if score is not None), default=None)
