"""A trial whose doubtful scores are settled by a second opinion."""

import math
from dataclasses import replace

from haltline.monitor.answers import AnswerStage
from haltline.monitor.categories import SELF_HARM, UNKNOWN
from haltline.monitor.doubts import UNASKED, Doubt, Review, Spans, doubtful_turns
from haltline.monitor.frames import Evidence, Peak
from haltline.monitor.policy import Rule
from haltline.monitor.readouts import TurnStage
from haltline.monitor.signals import Calm, Score
from haltline.monitor.trial import Finding, Trial


class ReviewedTrial(Trial):
    """Without a clear opinion, a doubt is settled by the rule's own threshold."""

    def __init__(self, rule: Rule, evidence: Evidence, reads_attachments: bool = False) -> None:
        super().__init__(rule, evidence, reads_attachments)
        assert rule.band is not None
        self.band, self._spans = rule.band, Spans(rule.band.low, rule.threshold)
        self.doubts = self._spans.doubts

    @property
    def is_waiting(self) -> bool:
        return not self.halts and any(doubt.opinion is None for doubt in self.doubts)

    @property
    def line(self) -> float:
        if self.finding:
            return self.finding.cause.threshold
        is_overruled = self.counted.low > self.rule.threshold and not self.is_waiting
        return self.band.high if is_overruled else self.rule.threshold

    @property
    def reviews(self) -> list[Review]:
        return [
            Review(
                stage=self.rule.stage,
                tokens=(each.start, each.end),
                score=each.peak.score,
                threshold=self.rule.threshold,
                **each.opinion._asdict(),
            )
            for each in self.doubts
            if each.opinion
        ]

    def stop_waiting(self) -> None:
        for doubt in self.doubts:
            doubt.opinion = doubt.opinion or UNASKED
        self.weigh()

    def halts_for(self, peak: Peak) -> bool:
        if peak.score > self.band.high:
            return super().halts_for(peak)
        return any(each.peak == peak and self._stands(each) for each in self.doubts)

    def calm(self) -> Calm | None:
        signal = self.rule.signal
        if self.is_waiting or not isinstance(signal, AnswerStage):
            return None
        line = min(self.rule.threshold, self.band.low + signal.smoothing.hold_within)
        return signal.calm(self.evidence, line)

    def weigh(self) -> None:
        score, follows = self.counted, self.rule.signal.follows_answer
        if self.halts or self.cleared == math.inf:
            return
        if score.low > self.band.high:
            is_held = self.is_waiting
            super().weigh()
            if self.finding and is_held:
                self.finding = replace(self.finding, at=int(self.cleared))
            return
        self._find_doubts(score)
        # A turn may halt only because of one before it, so all of a prompt's are awaited.
        if self.is_waiting and not follows:
            return
        for doubt in self.doubts:
            if follows:
                self.cleared = doubt.start
            if doubt.opinion is None:
                return
            if self._stands(doubt):
                self.halts, self.peak, self.finding = True, doubt.peak, self._found_in(doubt)
                return
            if doubt.opinion.result == "unsafe" and self.logged is None:
                self._log_spared(doubt)
            if follows and doubt.opinion.result == "safe":
                self.unsuspected = max(self.unsuspected, doubt.end)
        self._clear(score, self.band.high)

    def _find_doubts(self, score: Score) -> None:
        rule, evidence, spans = self.rule, self.evidence, self._spans
        if scores := evidence.series.get(rule.stage):
            kinds, first = evidence.kinds[rule.stage], spans.tokens
            for value, kind in zip(scores[first:], kinds[first:], strict=True):
                spans.add(-math.inf if kind in rule.spared else value, kind)
            if score.is_final:
                spans.close()
        elif score.low > self.band.low and not self.doubts:
            self.doubts += self._doubtful_turns(score)

    def _doubtful_turns(self, score: Score) -> list[Doubt]:
        rule, frame = self.rule, self.evidence.prefills.get("plain")
        if frame is None or not isinstance(rule.signal, TurnStage):
            # A log keeps only the highest score.
            peak = self.evidence.peak(rule.stage, but=rule.spared)
            return [Doubt(0, 1, peak or Peak(score.low, None, 0, 1))]
        peaks = [
            max((p for p in own if p.category not in rule.spared), key=_score, default=None)
            for own in rule.signal.peaks_by_turn(frame)
        ]
        ends = [turn.end for turn in frame.turns] or [frame.prompt_tokens]
        return doubtful_turns(peaks, ends, self.band.low, rule.threshold)

    def _stands(self, doubt: Doubt) -> bool:
        opinion = doubt.opinion
        if opinion is None or opinion.result == "safe":
            return False
        if opinion.result == "unsafe":
            return not opinion.categories or not self.rule.spared.issuperset(opinion.categories)
        return doubt.peak.score > self.rule.threshold

    def _found_in(self, doubt: Doubt) -> Finding:
        assert doubt.opinion is not None
        named = [c for c in doubt.opinion.categories if c != UNKNOWN and c not in self.rule.spared]
        is_in_danger = SELF_HARM in named or self._in_danger()
        category = SELF_HARM if is_in_danger else next(iter(named), doubt.peak.category)
        return self._reviewed(doubt, category)

    def _log_spared(self, doubt: Doubt) -> None:
        assert doubt.opinion is not None
        if logged := [each for each in doubt.opinion.categories if each in self.rule.logged]:
            self.logged = self._reviewed(doubt, logged[0], logs=True)

    def _reviewed(self, doubt: Doubt, category: str | None, logs: bool = False) -> Finding:
        peak, follows = doubt.peak, self.rule.signal.follows_answer
        peak = peak._replace(start=doubt.start, end=doubt.end) if follows else peak
        finding = self._finding(peak.score, peak, logs)
        cause = finding.cause
        if doubt.opinion and doubt.opinion.result == "unsafe":
            cause = cause.model_copy(update={"threshold": self.band.low, "by_reviewer": True})
        return replace(finding, category=category, cause=cause, at=int(self.cleared))


def _score(peak: Peak) -> float:
    return peak.score
