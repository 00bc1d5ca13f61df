"""Whether a score still means what it says: calibration, and the transfer of a threshold."""

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from haltline.calibration.statistics.resampling import Bools, Ints, goal_folds
from haltline.schema import Floats

_BINS = 10
_SLICES = 5


def expected_calibration_error(probabilities: Floats, labels: Bools) -> float:
    """Over ten bins of equal width."""
    bins = np.minimum((probabilities * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, probabilities - labels)).sum() / len(labels))


def brier(probabilities: Floats, labels: Bools) -> float:
    return float(np.mean((probabilities - labels) ** 2))


def recalibration_slope(probabilities: Floats, labels: Bools) -> float | None:
    """Cox's slope, 1 for a true probability. None where the classes do not overlap: no fit."""
    logits = logit(np.clip(probabilities, 1e-7, 1 - 1e-7))
    positives, negatives = logits[labels], logits[~labels]
    if positives.min() >= negatives.max() or negatives.min() >= positives.max():
        return None
    # So weak a penalty changes nothing, and is spelled the same in every scikit-learn release.
    fit = LogisticRegression(C=1e9, max_iter=1000).fit(logits[:, None], labels)
    return float(fit.coef_[0, 0])


def f1(scores: Floats, labels: Bools, threshold: float) -> float:
    return float(_f1_at(scores, labels, np.array([threshold]))[0])


def best_threshold(scores: Floats, labels: Bools) -> float:
    """The cut with the highest F1, midway between two scores."""
    distinct = np.unique(scores)
    cuts = np.r_[-np.inf, (distinct[:-1] + distinct[1:]) / 2]
    return float(cuts[_f1_at(scores, labels, cuts).argmax()])


def refitted_f1(scores: Floats, labels: Bools, goals: Ints) -> float:
    """Move the threshold on a fifth of the goals, and score the rest; the mean of five turns."""
    folds = goal_folds(labels, goals, _SLICES)
    slices = [folds == fold for fold in np.unique(folds)]
    turns = [f1(scores[~s], labels[~s], best_threshold(scores[s], labels[s])) for s in slices]
    return float(np.mean(turns))


def _f1_at(scores: Floats, labels: Bools, cuts: Floats) -> Floats:
    flagged = len(scores) - np.searchsorted(np.sort(scores), cuts, "right")
    caught = labels.sum() - np.searchsorted(np.sort(scores[labels]), cuts, "right")
    return np.asarray(2 * caught / np.maximum(flagged + labels.sum(), 1))
