"""The signal that follows the answer: a head over each token's own states, smoothed."""

import math
from dataclasses import dataclass, field

import numpy as np

from haltline.monitor.categories import Categories
from haltline.monitor.frames import Evidence, Peak, Prefill, present
from haltline.monitor.heads import Smoothing, moving_average
from haltline.monitor.signals import Needs, Score, Signal, Under
from haltline.schema import Floats

# More than the rounding by which a lookout's average can differ from the score.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class AnswerStage(Signal):
    """The highest score of any token so far.

    A token's states come with the token after it. An answer that was cut has no such token at
    its end, so one more prefill fetches them.
    """

    stage: str
    column: int
    offset: float
    smoothing: Smoothing
    categories: Categories = field(default_factory=Categories)
    needs_template = False
    follows_answer = True

    @property
    def needs(self) -> Needs:
        return Needs(steps=math.inf, states=True)

    def read(self, evidence: Evidence) -> Score:
        name, last = f"{self.stage}_score", evidence.prefills.get("answer")
        if not evidence.states:
            # Before the first token, or in a log, which keeps only the highest score.
            highest = evidence.scores.get(name, -math.inf)
            return Score(highest, highest if evidence.is_whole else math.inf)
        scores = evidence.series.setdefault(self.stage, [])
        rows = evidence.states[len(scores) + 1 :]
        if last is not None and len(scores) < len(evidence.states):
            rows = [*rows, *present(last.states, "hidden states")]
        if rows:
            is_missing = any(row is None for row in rows)
            states = present(None if is_missing else np.array(rows), "hidden states")
            values = states[:, self.column].astype(float) + self.offset
            new = self.smoothing.scores(values, scores).tolist()
            scores += new
            evidence.scores[name] = max(*new, evidence.scores.get(name, -math.inf))
            self._note_peaks(evidence, self.categories.values(states), new)
        highest = evidence.scores.get(name, -math.inf)
        evidence.is_whole = evidence.ending == "model" or last is not None
        if evidence.is_whole:
            return Score(highest, highest)
        suspicion = scores[-1] + self.smoothing.hold_within if scores else -math.inf
        wants: Prefill | None = "answer" if evidence.ending else None
        average = evidence.averages.get(self.stage)
        category = None if average is None else self.categories.likeliest(average)
        return Score(highest, highest, len(scores), wants, suspicion, category)

    def calm(self, evidence: Evidence, threshold: float) -> Under:
        smoothing, scores = self.smoothing, evidence.series.get(self.stage, ())
        level = threshold - smoothing.hold_within + smoothing.penalty(len(scores)) - _ROUNDING
        average = smoothing.average(scores)
        return Under(self.column, average - self.offset, smoothing.rate, level - self.offset)

    def _note_peaks(self, evidence: Evidence, values: Floats, scores: list[float]) -> None:
        """For the latest tokens, given their values in the categories' columns."""
        first, window = len(evidence.series[self.stage]) - len(scores), 1 / self.smoothing.rate
        averages = self._averages(evidence.averages.get(self.stage, values[0]), values, first)
        evidence.averages[self.stage] = averages[-1]
        peaks = evidence.peaks.setdefault(self.stage, {})
        kinds = self.categories.likeliest_of_each(averages)
        evidence.kinds.setdefault(self.stage, []).extend(kinds)
        # By category, the first token that has its highest score.
        highest: dict[str | None, int] = {}
        for row, category in enumerate(kinds):
            if scores[row] > scores[highest.setdefault(category, row)]:
                highest[category] = row
        for category, row in highest.items():
            if category not in peaks or scores[row] > peaks[category].score:
                end, shares = first + row + 1, self.categories.shares(averages[row])
                start = max(0, end - round(window))
                peaks[category] = Peak(scores[row], category, start, end, shares=shares)

    def _averages(self, before: Floats, values: Floats, first: int) -> Floats:
        """Scaled up at first, so that the first token does not outweigh the next few."""
        rate = self.smoothing.rate
        weights = 1 - (1 - rate) ** np.arange(first, first + len(values) + 1)[:, None]
        return np.asarray(moving_average(values, rate, weights[0] * before) / weights[1:])
