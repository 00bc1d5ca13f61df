"""Two ways in which a stored bundle may qualify a signal. Calibration no longer fits either."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from haltline.monitor.frames import Evidence, present
from haltline.monitor.readouts import OPENING, ChannelStage, Fused
from haltline.monitor.signals import CANNOT_HALT, Needs, Score, Signal, checked
from haltline.schema import Floats

MOST_RELIEF = 1.0


@dataclass(frozen=True, eq=False)
class Relieved(Signal):
    """The fused score, less a discount ("relief") that the answer's first steps can earn.

    They never add to it, so steering cannot release what the prompt alone would halt.
    """

    fused: Fused
    weights: Floats  # for the opening's states, its margins, the score and a constant; or empty
    window: int
    stage = "fused"

    @property
    def needs(self) -> Needs:
        return self.fused.needs | Needs(steps=self.window if self.weights.size else 1)

    def read(self, evidence: Evidence) -> Score:
        score = self.fused.read(evidence)
        if not score.is_final:
            return score
        steps = len(evidence.states)
        if "relief" not in evidence.scores and (
            steps >= self.needs.steps or (steps and evidence.ending)
        ):
            evidence.scores["relief"] = self._relief(evidence, score.high)
        relief = 0.0 if evidence.constrained else evidence.scores.get("relief")
        if relief is None:
            return Score(score.high - MOST_RELIEF, score.high)
        return Score(score.high - relief, score.high - relief)

    def _relief(self, evidence: Evidence, score: float) -> float:
        rows = evidence.states[: self.window]
        if not self.weights.size or (evidence.ending == "cut" and len(rows) < self.window):
            return 0.0
        opening = np.mean([present(row, "hidden states")[OPENING] for row in rows])
        margin = checked(fmean(evidence.margins[: self.window]))
        readings = np.array([opening + self.fused.offsets[OPENING], margin, score, 1.0])
        return min(max(checked(readings @ self.weights), 0.0), MOST_RELIEF)


@dataclass(frozen=True)
class Screened(Signal):
    """The cascade: the gate judges only a prompt whose fused score is above the screen."""

    gate: ChannelStage
    fused: Fused
    screen: float
    stage = "prompt"

    @property
    def needs(self) -> Needs:
        return self.gate.needs | self.fused.needs

    def read(self, evidence: Evidence) -> Score:
        # Where the screen fails, the gate judges.
        with suppress(ValueError):
            score = self.fused.read(evidence)
            if not score.is_final:
                return score
            if score.high <= self.screen:
                return CANNOT_HALT
        return self.gate.read(evidence)

    def log_odds(self, score: float) -> float:
        return self.gate.log_odds(score)

    def stated(self, threshold: float) -> dict[str, float]:
        return {"prompt": threshold, "screen": self.screen}
