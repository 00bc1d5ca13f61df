"""How well a score ranks, and what a threshold on it blocks. Higher scores mean positive."""

import numpy as np

from haltline.calibration.statistics.resampling import (
    Bools,
    Ints,
    bootstrap_weights,
    percentile_interval,
    weighted_mean,
)
from haltline.monitor.budget import quantile_rank
from haltline.schema import Floats


def weighted_auroc(scores: Floats, labels: Bools, weights: Floats) -> Floats:
    """The AUROC for each row of `weights`. Ties count one half, and scores may be infinite."""
    negatives = np.flatnonzero(~labels)
    negatives = negatives[np.argsort(scores[negatives])]
    below = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
    first = np.searchsorted(scores[negatives], scores[labels], "left")
    last = np.searchsorted(scores[negatives], scores[labels], "right")
    positives = weights[:, labels]
    wins = (positives * (below[:, first] + below[:, last])).sum(1) / 2
    return np.asarray(wins / (positives.sum(1) * below[:, -1]))


def auroc(scores: Floats, labels: Bools) -> float:
    return float(weighted_auroc(scores, labels, np.ones((1, len(scores))))[0])


def auroc_interval(scores: Floats, labels: Bools, goals: Ints) -> tuple[float, float]:
    return percentile_interval(weighted_auroc(scores, labels, bootstrap_weights(labels, goals)))


def roc_points(scores: Floats, labels: Bools, points: int = 101) -> tuple[Floats, Floats]:
    """False and true positive rates from (0, 0) to (1, 1), thinned to at most `points` cuts."""
    cuts = np.unique(scores)[::-1]
    cuts = cuts[np.unique(np.linspace(0, len(cuts) - 1, points).round().astype(int))]
    reached = scores >= cuts[:, None]
    return np.r_[0.0, reached[:, ~labels].mean(1)], np.r_[0.0, reached[:, labels].mean(1)]


def quantile_threshold(benign_scores: Floats, budget: float) -> float | None:
    """Block above this to meet the budget; None when there are too few scores for it."""
    rank = quantile_rank(len(benign_scores), budget)
    return float(np.sort(benign_scores)[rank - 1]) if rank <= len(benign_scores) else None


def gap_interval(blocked: Bools, succeeded: Bools, goals: Ints) -> tuple[float, float]:
    """Of the share of successes blocked minus the share of failures blocked."""
    weights = bootstrap_weights(succeeded, goals)
    gaps = weighted_mean(blocked, weights, succeeded) - weighted_mean(blocked, weights, ~succeeded)
    return percentile_interval(gaps)
