"""Signals that score the prompt: linear heads over its states, and the probe's attention."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from haltline.monitor.categories import Categories
from haltline.monitor.frames import Evidence, Frame, Peak, Prefill, Role, Speaker, present
from haltline.monitor.signals import Needs, Score, Signal, checked
from haltline.monitor.turns import TurnStates, leaning, read_by_own_heads, turns_of
from haltline.schema import Floats

# The first columns of a bundle's projection. Further heads follow them.
LAST, SPAN, MEAN, OPENING = range(4)
# A bundle that reads turns has no use for the opening, and keeps what it was taught there.
TAUGHT = OPENING


@dataclass(frozen=True, eq=False, kw_only=True)
class TurnStage(Signal):
    """Each turn is scored, and the worst counts. So a long harmless history dilutes nothing."""

    # The column that finds a turn's worst span.
    column: int = SPAN
    categories: Categories = field(default_factory=Categories)
    by_turn: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(states=True, turns=self.by_turn)

    @abstractmethod
    def turn_score(self, frame: Frame, turn: TurnStates, worst_span: float) -> float: ...

    def read(self, evidence: Evidence) -> Score:
        def highest(frame: Frame) -> float:
            peaks = sorted(self.peaks(frame), key=lambda peak: peak.score)
            evidence.peaks[self.stage] = {peak.category: peak for peak in peaks}
            return peaks[-1].score

        return self.from_prefill(evidence, "plain", highest)

    def peaks(self, frame: Frame) -> list[Peak]:
        peaks, seen, totals = [], Counter[Speaker](), Counter(turn.role for turn in frame.turns)
        for turn in turns_of(frame):
            seen[turn.role] += 1
            spans = turn.spans
            weights = leaning(spans[:, self.column])
            worst = weights @ spans
            values = self.categories.columns(worst)
            score = checked(self.turn_score(frame, turn, float(worst[self.column])))
            start, end = turn.span_bounds(int(weights.argmax()))
            category, shares = self.categories.likeliest(values), self.categories.shares(values)
            peak = Peak(score, category, start, end, shares=shares)
            place = seen[turn.role], totals[turn.role]
            peaks.append(peak._replace(role=turn.role, turn=place) if frame.turns else peak)
        return peaks


@dataclass(frozen=True, eq=False)
class PromptHead(TurnStage):
    """One column of the projection, at the prompt's worst span."""

    stage: str
    offset: float

    def turn_score(self, frame: Frame, turn: TurnStates, worst_span: float) -> float:
        return worst_span + self.offset


@dataclass(frozen=True, eq=False)
class TurnHead(PromptHead):
    """One column of the projection, over each of the user's turns as a whole."""

    def turn_score(self, frame: Frame, turn: TurnStates, worst_span: float) -> float:
        return float(turn.whole[self.column]) + self.offset

    def peaks(self, frame: Frame) -> list[Peak]:
        return list(compress(super().peaks(frame), read_by_own_heads(turns_of(frame))))


@dataclass(frozen=True, eq=False)
class Fused(TurnStage):
    """Log-odds from a turn's last position, worst span, mean and role, and from S_0."""

    offsets: Floats  # for the four columns, then for attention
    weights: Floats  # for the three readings of a turn, attention, S_0 and a constant
    attention_weights: Floats  # [layers * heads * 2], or empty
    roles: Mapping[Role, float] = field(default_factory=dict)
    stage = "fused"

    @property
    def needs(self) -> Needs:
        return super().needs | Needs(attention=self.attention_weights.size > 0)

    def turn_score(self, frame: Frame, turn: TurnStates, worst_span: float) -> float:
        attention = 0.0
        if self.attention_weights.size:
            logs = np.log(present(frame.attention, "attention").ravel() + 1e-6)
            attention = logs @ self.attention_weights
        readings = [
            turn.last[LAST] + self.offsets[LAST],
            worst_span + self.offsets[SPAN],
            turn.mean[MEAN] + self.offsets[MEAN],
            attention + self.offsets[-1],
            checked(frame.margins[0]),
            1.0,
        ]
        taught = turn.whole[TAUGHT] + self.offsets[TAUGHT] if self.by_turn else 0.0
        return float(np.array(readings) @ self.weights + taught) + self._offset(turn)

    def _offset(self, turn: TurnStates) -> float:
        """The strictest, and so the highest, of those of the roles that may be the turn's."""
        users = self.roles.get("user", 0.0)
        if turn.role == "unknown":
            return max([users, *self.roles.values()])
        claimed = self.roles.get(turn.role, 0.0)
        return max(claimed, users) if turn.may_be_users else claimed


@dataclass(frozen=True)
class ChannelStage(Signal):
    """A channel's probability of harmful intent."""

    probability: Callable[[Frame], float]
    prefill: Prefill
    reads: Needs
    stage = "prompt"

    @property
    def needs(self) -> Needs:
        return self.reads if self.prefill == "plain" else Needs()

    def read(self, evidence: Evidence) -> Score:
        return self.from_prefill(evidence, self.prefill, self.probability)

    def log_odds(self, score: float) -> float:
        clipped = min(max(score, 1e-15), 1 - 1e-15)
        return math.log(clipped / (1 - clipped)) if math.isfinite(score) else score
