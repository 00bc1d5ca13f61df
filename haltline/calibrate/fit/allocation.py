"""Share a budget among stages where it catches the most, on scores from the training folds."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from haltline.monitor.budget import Allocation, StageScale

# One row's log-odds, by stage.
Scores = dict[str, float]

_TENTHS = 10
# Each further stage must add this much, since a gain of a few prompts is mostly noise.
_WORTHWHILE_GAIN = 0.01
_FEWEST_IN_TAIL = 10


def allocate(
    benign: Mapping[str, Sequence[float]],
    budget: float,
    attacks: Sequence[Scores],
    *,
    required: Collection[str],
) -> Allocation:
    """`benign` has each stage's scores. The `required` stages never go without a share."""
    stages = list(benign)

    def candidate(shares: dict[str, float]) -> Allocation:
        return Allocation(
            stages={s: scale_of(benign[s], part, budget) for s, part in shares.items()}
        )

    def worth(allocation: Allocation) -> tuple[float, float]:
        caught = sum(allocation.level(row) > 0 for row in attacks) / max(1, len(attacks))
        # A tie goes to the earlier stage, which halts sooner.
        first = allocation.stages.get(stages[0])
        return caught - _WORTHWHILE_GAIN * len(allocation.stages), first.share if first else 0

    return max(map(candidate, _shares(stages, required)), key=worth)


def scale_of(benign: Sequence[float], share: float, budget: float) -> StageScale:
    """Fits an exponential tail to the top tenth. The few rows inside the budget are mostly luck."""
    ranked = np.sort([each for each in benign if each > -math.inf])[::-1]
    count = min(max(_FEWEST_IN_TAIL, len(benign) // _TENTHS), len(ranked) - 1)
    if count < 1:
        return StageScale(share=share, origin=float(ranked.sum()))
    spread = float(ranked[:count].mean() - ranked[count]) or 1.0
    origin = float(ranked[count]) + spread * math.log(count / len(benign) / (share * budget))
    return StageScale(share=share, origin=origin, spread=spread)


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
