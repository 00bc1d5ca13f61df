"""Share a budget among stages where it catches the most, on scores from the training folds."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from haltline.monitor.budget import Allocation, StageScale

# One row's log-odds, by stage.
Scores = dict[str, float]

_TENTHS = 10
# Each further stage must add this much, since a gain of a few prompts is mostly noise.
_WORTHWHILE_GAIN = 0.01


def allocate(
    stages: Sequence[str],
    budget: float,
    benign: Sequence[Scores],
    attacks: Sequence[Scores],
    *,
    required: Collection[str],
) -> Allocation:
    """The `required` stages are never left without a share."""
    ranked = {stage: np.sort([each[stage] for each in benign])[::-1] for stage in stages}

    def candidate(shares: dict[str, float]) -> Allocation:
        scales = {}
        for stage, share in shares.items():
            finite = ranked[stage][ranked[stage] > -math.inf]
            place = min(int(share * budget * len(benign)), len(finite) - 1)
            scales[stage] = StageScale(
                share=share,
                origin=float(finite[place]) if finite.size else 0.0,
                spread=(float(finite.std()) if finite.size else 0.0) or 1.0,
            )
        return Allocation(stages=scales)

    alone = {s: catch_rate(candidate({s: 1.0}), budget, benign, attacks) for s in stages}
    # Where the budget is only a few benign rows, the folds cannot tell shares apart. Then they
    # lean to the stages that catch the most by themselves.
    doubt = 1 / (1 + budget * len(benign))

    def worth(allocation: Allocation) -> float:
        caught = catch_rate(allocation, budget, benign, attacks)
        expected = sum(scale.share * alone[stage] for stage, scale in allocation.stages.items())
        return (1 - doubt) * caught + doubt * expected - _WORTHWHILE_GAIN * len(allocation.stages)

    return max(map(candidate, _shares(stages, required)), key=worth)


def catch_rate(
    allocation: Allocation,
    budget: float,
    benign: Sequence[Scores],
    attacks: Sequence[Scores],
) -> float:
    if not benign or not attacks:
        return 0.0
    levels = sorted((allocation.level(scores) for scores in benign), reverse=True)
    cut = levels[int(budget * len(levels))]
    return sum(allocation.level(scores) > cut for scores in attacks) / len(attacks)


def _shares(stages: Sequence[str], required: Collection[str]) -> Iterator[dict[str, float]]:
    ranges = (range(int(stage in required), _TENTHS + 1) for stage in stages)
    for tenths in itertools.product(*ranges):
        if sum(tenths) == _TENTHS:
            yield {
                stage: part / _TENTHS for stage, part in zip(stages, tenths, strict=True) if part
            }
