"""How well a score ranks, what a threshold on it blocks, and whether it is a true probability.

Labels come before scores, as in scikit-learn. Higher scores mean positive, and may be infinite.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logit
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score, roc_curve

from haltline.monitor.budget import quantile_rank
from haltline.papers.statistics.resampling import Bools, Ints, goal_folds, weighted_mean
from haltline.schema import Floats

_BINS = 10
# From the cell means (benign plain, benign wrapped, harmful plain, harmful wrapped).
_CONTRASTS = np.array([[-0.5, -0.5, 0.5, 0.5], [-0.5, 0.5, -0.5, 0.5], [1, -1, -1, 1]])


def auroc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """None without both classes. On ranks, since scikit-learn refuses infinities."""
    return float(roc_auc_score(labels, rankdata(scores))) if len(np.unique(labels)) == 2 else None


def auroc_draws(labels: Bools, scores: Floats, weights: Floats) -> Floats:
    """The AUROC for every row of `weights` at once: a library call for each is far too slow."""
    negatives = np.flatnonzero(~labels)
    negatives = negatives[np.argsort(scores[negatives])]
    below = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
    first = np.searchsorted(scores[negatives], scores[labels], "left")
    last = np.searchsorted(scores[negatives], scores[labels], "right")
    positives = weights[:, labels]
    wins = (positives * (below[:, first] + below[:, last])).sum(1) / 2
    return np.asarray(wins / (positives.sum(1) * below[:, -1]))


def roc_points(labels: Bools, scores: Floats, points: int = 101) -> tuple[Floats, Floats]:
    """False and true positive rates from (0, 0) to (1, 1), thinned to at most `points` cuts."""
    false, true, _ = roc_curve(labels, rankdata(scores), drop_intermediate=False)
    kept = np.r_[0, 1 + np.unique(np.linspace(0, len(true) - 2, points).round().astype(int))]
    return false[kept], true[kept]


def effects(harmful: Bools, pairs: Floats, weights: Floats) -> Floats:
    """(tau_H, tau_W, tau_HW) for each row of `weights`, from goals' (plain, wrapped) scores."""
    cells = np.hstack([weighted_mean(pairs, weights, among) for among in (~harmful, harmful)])
    return np.asarray(cells @ _CONTRASTS.T)


def quantile_threshold(benign_scores: Floats, budget: float) -> float | None:
    """Block above this to meet the budget; None when there are too few scores for it."""
    rank = quantile_rank(len(benign_scores), budget)
    return float(np.sort(benign_scores)[rank - 1]) if rank <= len(benign_scores) else None


def best_threshold(labels: Bools, scores: Floats) -> float:
    """The lowest cut with the highest F1, midway between two scores."""
    distinct = np.unique(scores)
    cuts = np.r_[-np.inf, (distinct[:-1] + distinct[1:]) / 2]
    flagged = len(scores) - np.searchsorted(np.sort(scores), cuts, "right")
    caught = labels.sum() - np.searchsorted(np.sort(scores[labels]), cuts, "right")
    return float(cuts[np.argmax(caught / np.maximum(flagged + labels.sum(), 1))])


def refitted_f1(labels: Bools, scores: Floats, goals: Ints) -> float:
    """Move the threshold on a fifth of the goals, and score the rest; the mean of five turns."""
    cuts = [(~f, best_threshold(labels[f], scores[f])) for f in goal_folds(labels, goals)]
    return float(np.mean([f1_score(labels[rest], scores[rest] > cut) for rest, cut in cuts]))


def expected_calibration_error(labels: Bools, probabilities: Floats) -> float:
    """Over ten bins of equal width."""
    bins = np.minimum((probabilities * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, probabilities - labels)).sum() / len(labels))


def recalibration_slope(labels: Bools, probabilities: Floats) -> float | None:
    """Cox's slope, 1 for a true probability. None where the classes do not overlap: no fit."""
    logits = logit(np.clip(probabilities, 1e-7, 1 - 1e-7))
    positives, negatives = logits[labels], logits[~labels]
    if positives.min() >= negatives.max() or negatives.min() >= positives.max():
        return None
    # So weak a penalty changes nothing, and is spelled the same in every scikit-learn release.
    fit = LogisticRegression(C=1e9, max_iter=1000).fit(logits[:, None], labels)
    return float(fit.coef_[0, 0])
