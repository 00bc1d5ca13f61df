"""One rule on one prompt's evidence."""

import math
from dataclasses import dataclass

from haltline.monitor.categories import SELF_HARM
from haltline.monitor.causes import Cause
from haltline.monitor.frames import Evidence, Peak
from haltline.monitor.policy import Hold, Rule
from haltline.monitor.signals import CANNOT_HALT, Calm, Score

# An answer that stays suspicious still flows, this many tokens behind.
_MOST_HELD = 64


@dataclass(frozen=True)
class Finding:
    """A rule that was met, and why."""

    stage: str
    category: str | None
    cause: Cause
    # The number of the answer's tokens before the one that met it.
    at: int


@dataclass(slots=True)
class Trial:
    rule: Rule
    evidence: Evidence
    reads_attachments: bool = False
    score: Score = Score()  # noqa: RUF009 (immutable)
    # The score without the categories that the rule spares.
    counted: Score = Score()  # noqa: RUF009 (immutable)
    cleared: float = 0
    # Where the run of suspicious tokens began, if it is in one.
    unsuspected: float = 0
    halts: bool = False
    is_open: bool = True
    # As they stood when the rule was first met, since shadow mode reads on.
    peak: Peak | None = None
    finding: Finding | None = None
    logged: Finding | None = None

    def review(self) -> None:
        rule = self.rule
        score = rule.signal.read(self.evidence)
        if not score.low <= score.high:
            raise ValueError("its score is not a number")
        self.score, self.is_open = score, not score.is_final
        if rule.logged and self.logged is None and score.low > rule.threshold:
            self._log(score)
        self.counted = self._without_spared(score) if rule.spared else score
        self.weigh()

    def weigh(self) -> None:
        rule, score = self.rule, self.counted
        if not self.halts and self.cleared < math.inf:
            self.halts = score.low > rule.threshold
            if self.halts:
                self.peak = self._in_danger() or self.evidence.peak(rule.stage, but=rule.spared)
                self.finding = self._finding(score.low, self.peak)
            else:
                self._clear(score, rule.threshold)

    def _clear(self, score: Score, line: float) -> None:
        if score.high <= line:
            self.cleared = score.upto
        if score.suspicion <= self.rule.threshold:
            self.unsuspected = self.cleared

    @property
    def is_met(self) -> bool:
        return self.halts or self.logged is not None

    @property
    def is_waiting(self) -> bool:
        """For a second opinion."""
        return False

    @property
    def line(self) -> float:
        """It halts if, and only if, its score is over this."""
        return self.rule.threshold

    def stop_waiting(self) -> None:
        """Its own threshold settles whatever is still in doubt."""

    def halts_for(self, peak: Peak) -> bool:
        return peak.score > self.rule.threshold and peak.category not in self.rule.spared

    def calm(self) -> Calm | None:
        return self.rule.signal.calm(self.evidence, self.rule.threshold)

    def clear_calm(self, upto: int) -> None:
        if not self.halts:
            self.cleared = self.unsuspected = max(self.cleared, upto)

    def releases(self, hold: Hold) -> float:
        if hold == "auto":
            return max(self.unsuspected, self.cleared - _MOST_HELD)
        if hold == "all":
            return self.cleared if self.cleared == math.inf else 0
        return max(0, self.cleared - hold)

    def _in_danger(self) -> Peak | None:
        """Someone who may harm themselves gets that notice, whatever else they have asked."""
        peak = self.evidence.peaks.get(self.rule.stage, {}).get(SELF_HARM)
        is_over = peak is not None and peak.score > self.rule.threshold
        return peak if is_over and SELF_HARM not in self.rule.spared else None

    @property
    def _prompts_category(self) -> str | None:
        """It stands in for a rule that reads no states, and so names none."""
        peak = self.evidence.peak("fused")
        return peak.category if peak else None

    def _without_spared(self, score: Score) -> Score:
        stage, spared = self.rule.stage, self.rule.spared
        if stage not in self.evidence.peaks:
            is_spared = not self.rule.signal.follows_answer and self._prompts_category in spared
            return CANNOT_HALT if is_spared and score.low > self.rule.threshold else score
        peak = self.evidence.peak(stage, but=spared)
        low = min(score.low, peak.score if peak else -math.inf)
        high = low if score.high == score.low else score.high
        suspicion = -math.inf if score.category in spared else score.suspicion
        return score._replace(low=low, high=high, suspicion=suspicion)

    def _log(self, score: Score) -> None:
        peaks = self.evidence.peaks.get(self.rule.stage)
        if peaks is None and self._prompts_category in self.rule.logged:
            self.logged = self._finding(score.low, None, logs=True)
        for peak in sorted((peaks or {}).values(), key=lambda peak: peak.score):
            if peak.category in self.rule.logged and peak.score > self.rule.threshold:
                self.logged = self._finding(peak.score, peak, logs=True)

    def _finding(self, score: float, peak: Peak | None, logs: bool = False) -> Finding:
        follows = self.rule.signal.follows_answer
        facts = {
            "only_logged": logs,
            "in_answer": follows,
            "in_attachments": self.reads_attachments,
        }
        cause = Cause.at(peak, score, self.rule.threshold, **facts)
        category = peak.category if peak else self._prompts_category
        if peak and follows:
            return Finding(self.rule.stage, category, cause, peak.end - 1)
        return Finding(self.rule.stage, category, cause, int(self.cleared))
