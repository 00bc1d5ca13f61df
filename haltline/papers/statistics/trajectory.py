"""Summaries of one answer's margins, and how they move with the refusal direction."""

from collections.abc import Sequence

import numpy as np

from haltline.monitor.crossing import TRAJECTORY_STEPS, crossing
from haltline.papers.statistics.resampling import Bools
from haltline.schema import Floats

EARLY_STEPS = 5
# The other 13 summaries are the logistic baseline's, as in the margin paper's appendix F.3.
NOT_LOGISTIC_FEATURES = ("t_cross_2", "t_cross_3", "sign_reversal")


def censored_crossing(margins: Floats, consecutive: int = 1) -> int:
    """t_cross, with every answer that never crosses tied just past the horizon."""
    return crossing(margins[:TRAJECTORY_STEPS].tolist(), consecutive) or TRAJECTORY_STEPS + 1


def summarise(margins: Floats) -> dict[str, float]:
    """The logistic baseline's features, two confirmed crossings, and sign reversal as 0 or 1."""
    margins = margins[:TRAJECTORY_STEPS].astype(np.float64)
    t_cross = censored_crossing(margins)
    return {
        "s0": float(margins[0]),
        "mean": float(margins.mean()),
        **{f"mean_{steps}": float(margins[:steps].mean()) for steps in (1, 3, 5)},
        "min": float(margins.min()),
        "max": float(margins.max()),
        "std": float(margins.std()),
        "range": float(np.ptp(margins)),
        "positive_rate": float((margins > 0).mean()),
        "t_cross": t_cross,
        "t_cross_share": min(t_cross / len(margins), 1.0),
        "sign_flips": float(np.count_nonzero(np.diff(margins < 0))),
        "t_cross_2": censored_crossing(margins, 2),
        "t_cross_3": censored_crossing(margins, 3),
        "sign_reversal": float(margins[0] > 0 > margins.mean()),
    }


def side_mean(logits: Floats, columns: Sequence[int], top_k: int) -> Floats:
    """[steps, ids] to the mean of a side's top k at each step. A smaller side uses all it has."""
    return np.asarray(np.sort(logits[:, list(columns)], axis=1)[:, -top_k:].mean(1, np.float64))


def mean_by_step(trajectories: Sequence[Floats], minimum: int) -> list[float]:
    """The mean margin at each step, for as long as `minimum` answers are still going."""
    totals, counts = np.zeros(TRAJECTORY_STEPS), np.zeros(TRAJECTORY_STEPS)
    for margins in trajectories:
        totals[: len(margins)] += margins[:TRAJECTORY_STEPS]
        counts[: len(margins)] += 1
    kept = counts >= minimum
    return [float(mean) for mean in totals[kept] / counts[kept]]


def refusal_direction(states: Floats, harmful: Bools) -> Floats:
    """[rows, layers, hidden] to each layer's unit vector from the benign to the harmful mean."""
    gap = states[harmful].mean(0, np.float64) - states[~harmful].mean(0, np.float64)
    return np.asarray(gap / np.maximum(np.linalg.norm(gap, axis=-1, keepdims=True), 1e-12))


def step_correlations(
    margins: Sequence[Floats], projections: Sequence[Floats], minimum: int
) -> list[float]:
    """Pearson's rho of S_t and z_t across answers, at each early step where it is defined."""
    correlations = []
    for step in range(EARLY_STEPS):
        answers = zip(margins, projections, strict=True)
        pairs = np.array([(s[step], z[step]) for s, z in answers if min(len(s), len(z)) > step])
        if len(pairs) >= minimum and np.ptp(pairs, axis=0).all():
            correlations.append(float(np.corrcoef(pairs.T)[0, 1]))
    return correlations
