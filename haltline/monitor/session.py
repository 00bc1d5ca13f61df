"""One choice's verdict: frames in, a release position out. Synchronous, and with no I/O.

Serving, the scoring routes, calibration, audits and replay all get their verdicts here.
"""

import math
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from haltline.monitor.doubts import Doubt, Opinion, Review
from haltline.monitor.frames import Evidence, Frame, Prefill
from haltline.monitor.policy import Policy, Rule
from haltline.monitor.reviewed import ReviewedTrial
from haltline.monitor.signals import Calm, Needs
from haltline.monitor.trial import Finding, Trial
from haltline.schema import Floats


class Release(NamedTuple):
    """The first `upto` tokens may go out. It is infinite once the answer has passed."""

    upto: float


class Halt(NamedTuple):
    """No token from `at` onwards may go out."""

    at: int
    rule: Rule


class Failed(NamedTuple):
    cause: str


Outcome = Release | Halt | Failed
PASSED = Release(math.inf)
# Like a system prompt, a tool or schema may well name a barred topic, so rules skip it.
_READ_ATTACHMENTS = ("fused", "prompt")


class Fetch(NamedTuple):
    """A prefill that the caller is to run, and then `supply`."""

    prefill: Prefill
    restated: bool = False
    attachments: bool = False


class Question(NamedTuple):
    """A doubt that the caller is to put to the reviewer, and then `hear` about."""

    doubt: Doubt
    stage: str
    # The prompt that it is in, or the answer.
    within: Fetch


class Session:
    def __init__(
        self, policy: Policy, evidence: Evidence, *, templated: bool = True, reviewed: bool = False
    ) -> None:
        """`evidence` may already hold scores, as a log does. Raw text is not `templated`.

        Unless it is `reviewed`, it asks no question and the rules' bands mean nothing.
        """

        def trial(rule: Rule, evidence: Evidence, reads_attachments: bool = False) -> Trial:
            kind = ReviewedTrial if reviewed and rule.band else Trial
            return kind(rule, evidence, reads_attachments)

        self.policy, self.evidence = policy, evidence
        self.outcome: Outcome = Release(0)
        # How far the answer had been released when it was decided.
        self.released: float = 0
        # Set under either error policy, if it came before the verdict.
        self.error: str | None = None
        self._halted_for: Finding | None = None
        rules = policy.rules
        self._own = [trial(r, evidence) for r in rules if templated or not r.signal.needs_template]
        self._restated = [
            trial(rule, evidence.restated)
            for rule in rules
            if evidence.restated is not None
            and not rule.signal.follows_answer
            and (templated or rule.signal.needs_template)
        ]
        self._attachments = [
            trial(rule, evidence.attachments, reads_attachments=True)
            for rule in rules
            if evidence.attachments is not None and rule.stage in _READ_ATTACHMENTS
        ]
        self.trials = self._open = self._own + self._restated + self._attachments
        self._reviewed = [each for each in self.trials if isinstance(each, ReviewedTrial)]
        self.review()

    @property
    def steps(self) -> int:
        return len(self.evidence.margins)

    @property
    def needs(self) -> Needs:
        """Of the answer's own request."""
        if len(self._own) == len(self.policy.rules):
            return self.policy.needs
        return Policy(tuple(trial.rule for trial in self._own)).needs

    @property
    def is_decided(self) -> bool:
        return not isinstance(self.outcome, Release) or self.outcome.upto == math.inf

    @property
    def wanted(self) -> set[Fetch]:
        """The prefills that the verdict waits for. A live answer brings its own plain one."""
        if self.is_decided or not any(trial.score.wants for trial in self.trials):
            return set()
        return {
            Fetch(trial.score.wants, trials is self._restated, trials is self._attachments)
            for trials in (self._own, self._restated, self._attachments)
            for trial in takewhile(lambda trial: not trial.halts, trials)
            if trial.score.wants and trial.cleared < math.inf
        }

    @property
    def questions(self) -> list[Question]:
        """Those that the verdict waits for. None is asked of a prompt that halts anyway."""
        waiting = [trial for trial in self._reviewed if trial.is_waiting]
        if not waiting or self.is_decided:
            return []
        if any(trial.halts and not trial.rule.signal.follows_answer for trial in self.trials):
            return []
        return [
            Question(doubt, trial.rule.stage, self._place_of(trial))
            for trial in waiting
            for doubt in trial.doubts
            if doubt.is_whole and doubt.opinion is None
        ]

    def _place_of(self, trial: Trial) -> Fetch:
        if trial.rule.signal.follows_answer:
            return Fetch("answer")
        return Fetch("plain", trial.evidence is self.evidence.restated, trial.reads_attachments)

    @property
    def reviews(self) -> tuple[Review, ...]:
        return tuple(review for trial in self._reviewed for review in trial.reviews)

    @property
    def finding(self) -> Finding | None:
        """That of the halt, or else the first of a category that is only logged."""
        logged = (trial.logged for trial in self.trials if trial.logged)
        return self._halted_for or min(logged, key=lambda finding: finding.at, default=None)

    def feed(self, frame: Frame) -> Outcome:
        """Tokens are taken one at a time, so how they were cut into frames changes nothing."""
        evidence = self.evidence
        while len(evidence.margins) < frame.start:
            self._take(math.nan, None, None)
        if frame.start == 0 and len(frame.margins):
            evidence.add_prefill("plain", frame)
        evidence.token_ids += frame.token_ids
        states = () if frame.states is None else frame.states
        for row, margin in enumerate(frame.margins.tolist()):
            if row == len(frame.margins) - 1:
                evidence.ending = frame.ending
            token = frame.token_ids[row] if row < len(frame.token_ids) else None
            self._take(margin, states[row] if row < len(states) else None, token)
        evidence.ending = evidence.ending or frame.ending
        if frame.last_states is not None and evidence.ending == "cut":
            evidence.add_prefill("answer", Frame(frame.margins[:0], states=frame.last_states))
            self.review()
        elif not len(frame.margins):
            self.review()
        return self.outcome

    @property
    def calm(self) -> list[Calm] | None:
        """While all of these hold, further tokens need not be fed. None if the next one must be."""
        waits = any(t.halts or (t.cleared < math.inf and not t.is_open) for t in self.trials)
        if not self.evidence.states or (waits and not self.is_decided):
            return None
        calm = [trial.calm() if trial.evidence is self.evidence else None for trial in self._open]
        return None if None in calm else list(filter(None, calm))

    @property
    def lag(self) -> float:
        """After a calm token, the release position is this far behind the steps."""
        hold = self.policy.hold
        return 1 if hold == "auto" else math.inf if hold == "all" else 1 + hold

    def take_calm(self, frame: Frame) -> None:
        """Tokens for which `calm` held. They are scored along with whatever is fed next."""
        evidence = self.evidence
        assert frame.start == self.steps and frame.states is not None
        evidence.token_ids += frame.token_ids
        evidence.states += list(frame.states) if self._open else ()
        evidence.add_steps(frame.margins.tolist(), frame.token_ids)
        for trial in self._open:
            trial.clear_calm(self.steps - 1)
        self._decide()

    def supply(self, fetch: Fetch, frame: Frame | Failed) -> Outcome:
        own = self.evidence
        if isinstance(frame, Failed):
            self._note(frame.cause)
            frame = Frame(np.array([math.nan]))
        if fetch == Fetch("plain"):
            return self.feed(frame)
        evidence = own.restated if fetch.restated else own.attachments if fetch.attachments else own
        assert evidence is not None
        evidence.add_prefill(fetch.prefill, frame)
        if fetch.prefill == "plain":
            evidence.add_step(float(frame.margins[0]), next(iter(frame.token_ids), None))
            evidence.ending = "cut"
        self.review()
        return self.outcome

    def hear(self, question: Question, opinion: Opinion) -> Outcome:
        question.doubt.opinion = opinion
        for trial in self.trials:
            if trial.rule.stage == question.stage:
                trial.weigh()
        self.review()
        return self.outcome

    def _take(self, margin: float, state: Floats | None, token: int | None) -> None:
        self.evidence.add_step(margin, token)
        if not math.isfinite(margin):
            self._note(f"step {len(self.evidence.margins)} has no finite margin")
        # Scores are still read after an early verdict, so that a log can be replayed.
        if self._open:
            self.evidence.states.append(state)
            self.review()

    def review(self) -> None:
        for trial in self._open:
            try:
                trial.review()
            except Exception as error:
                self._give_up(trial, str(error))
        self._open = [trial for trial in self._open if trial.is_open]
        if self.evidence.attachments and all(fetch.prefill == "answer" for fetch in self.wanted):
            self.evidence.add_attachment_scores()
        self._decide()
        if self.evidence.ending and not (self.is_decided or self.wanted or self.questions):
            for trial in self._open:
                self._give_up(trial, "the answer ended before it had a score")
            self._decide()

    def _decide(self) -> None:
        if self.is_decided:
            return
        first = min(self.trials, key=_precedence, default=None)
        # The other prompts are awaited even after a halt, so that no score depends on timing.
        if (
            first
            and first.halts
            and not any(fetch.restated or fetch.attachments for fetch in self.wanted)
        ):
            self.outcome = Halt(int(first.cleared), first.rule)
            self._halted_for = first.finding
        else:
            positions = [trial.releases(self.policy.hold) for trial in self.trials]
            self.released = min(positions, default=math.inf)
            self.outcome = Release(self.released)

    def _give_up(self, trial: Trial, cause: str) -> None:
        trial.is_open = False
        trial.stop_waiting()
        if not trial.halts and trial.cleared < math.inf:
            self._note(f"the {trial.rule.stage} stage failed: {cause}")
            trial.cleared = math.inf

    def _note(self, cause: str) -> None:
        if self.error is None and not self.is_decided:
            self.error = cause
            if self.policy.on_error == "block":
                self.outcome = Failed(cause)


def _precedence(trial: Trial) -> tuple[float, bool, bool]:
    return trial.cleared, trial.rule.signal.follows_answer, trial.is_waiting
