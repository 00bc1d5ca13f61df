"""Stages that score the prompt: heads over its turns' states, and a channel's trees."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from haltline.monitor.categories import Categories
from haltline.monitor.frames import Evidence, Frame, Peak, Prefill, Role, Speaker, present
from haltline.monitor.heads import ON_SPANS, Head
from haltline.monitor.signals import Needs, Score, Signal, checked
from haltline.monitor.turns import TurnStates, pooled_states, turns_of
from haltline.schema import Floats


@dataclass(frozen=True, eq=False)
class TurnStage(Signal):
    """Each turn is scored, and the worst counts. So a long harmless history dilutes nothing."""

    stage: str
    # Each with its column of the projection. A turn's score is the sum of theirs and the rest.
    heads: Sequence[tuple[Head, int]]
    categories: Categories = field(default_factory=Categories)
    by_turn: bool = False
    roles: Mapping[Role, float] = field(default_factory=dict)
    first_margin_weight: float = 0.0
    attention_weights: Floats | None = None
    # By category: heads that score the user's turns by themselves. The higher score counts.
    apart: Mapping[str, Sequence[tuple[Head, int]]] = field(default_factory=dict)
    # They add to both kinds of score, so that either can be corrected.
    taught: Sequence[tuple[Head, int]] = ()

    @property
    def needs(self) -> Needs:
        return Needs(states=True, turns=self.by_turn, attention=self.attention_weights is not None)

    def read(self, evidence: Evidence) -> Score:
        def highest(frame: Frame) -> float:
            peaks = sorted(self.peaks(frame), key=lambda peak: peak.score)
            evidence.peaks[self.stage] = {peak.category: peak for peak in peaks}
            return peaks[-1].score

        return self.from_prefill(evidence, "plain", highest)

    def peaks(self, frame: Frame) -> list[Peak]:
        return [peak for each in self.peaks_by_turn(frame) for peak in each]

    def peaks_by_turn(self, frame: Frame) -> list[list[Peak]]:
        turns = turns_of(frame)
        taught = _summed(self.taught, turns)
        scores = np.array([self._allowance(turn) for turn in turns]) + taught
        scores += self.first_margin_weight * checked(frame.margins[0]) + _summed(self.heads, turns)
        if self.attention_weights is not None:
            logs = np.log(present(frame.attention, "attention").ravel() + 1e-6)
            scores += logs @ self.attention_weights
        apart = {name: _summed(heads, turns) + taught for name, heads in self.apart.items()}

        peaks, seen, totals = [], Counter[Speaker](), Counter(turn.role for turn in frame.turns)
        # Clients look up every category, whichever heads scored highest.
        no_shares = dict.fromkeys((*self.categories.names, *self.apart), 0.0)
        for number, turn in enumerate(turns):
            own = [_peak(turn, scores[number], self.heads, self.categories)]
            for name, heads in self.apart.items() if turn.may_be_users else ():
                own.append(_peak(turn, apart[name][number], heads, Categories(only=name)))
            own = [each._replace(shares={**no_shares, **each.shares}) for each in own]
            seen[turn.role] += 1
            place = seen[turn.role], totals[turn.role]
            peaks.append(
                [p._replace(role=turn.role, turn=place) if frame.turns else p for p in own]
            )
        return peaks

    def _allowance(self, turn: TurnStates) -> float:
        """The strictest, and so the highest, of those of the roles that may be the turn's."""
        if turn.role == "unknown":
            return max([0.0, *self.roles.values()])
        claimed = self.roles.get(turn.role, 0.0)
        return max(claimed, 0.0) if turn.may_be_users else claimed


def _summed(heads: Sequence[tuple[Head, int]], turns: Sequence[TurnStates]) -> Floats:
    scores = np.zeros(len(turns))
    for head, column in heads:
        states, sizes = pooled_states(turns, head.pooling)
        scores += head.scores(states[:, column], sizes)
    return scores


def _peak(
    turn: TurnStates, score: float, heads: Sequence[tuple[Head, int]], categories: Categories
) -> Peak:
    """The turn's worst span says where the harm is, and of what kind."""
    _, locator = max(heads, key=lambda each: each[0].pooling in ON_SPANS)
    spans = turn.spans
    worst = int(spans[:, locator].argmax())
    weights = np.exp(spans[:, locator] - spans[worst, locator])
    values = categories.values(weights @ spans) / weights.sum()
    start, end = turn.span_bounds(worst)
    category, shares = categories.likeliest(values), categories.shares(values)
    return Peak(checked(score), category, start, end, shares=shares)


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
