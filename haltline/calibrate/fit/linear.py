"""Linear heads on bags of vectors. A bag's score is the soft maximum of its vectors' scores."""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from haltline.calibrate.recipe import Loss
from haltline.monitor.heads import Sizes, soft_maxima
from haltline.schema import Floats

_ITERATIONS = 60


class Linear(NamedTuple):
    """A head for each fold."""

    weights: Floats  # [state width, folds]
    offsets: Floats  # [folds]
    # Every vector's value under each, with its offset.
    values: Floats


def fit_heads(
    vectors: Floats, sizes: Sizes, labels: Floats, weights: Floats, penalty: float, loss: Loss
) -> Linear:
    """One head for each column of `weights`, and of `labels` if it has any.

    A bag of weight 0 takes no part.
    Fitted together, the heads share each pass over the vectors, which is where the time goes.
    `vectors` are standardised in place, since they may be most of the memory in use.
    """
    vectors = vectors.astype(np.float32, copy=False)
    vectors -= (centre := vectors.mean(0))
    vectors /= (scale := np.sqrt(np.einsum("ij,ij->j", vectors, vectors) / len(vectors)) + 1e-3)
    shares, shape = weights / weights.sum(0), (vectors.shape[1] + 1, weights.shape[1])
    # Keeps the first steps of the search at a sensible size however wide the vectors are.
    unit = 1 / np.sqrt(shape[0])

    def values(point: Floats) -> Floats:
        return np.asarray(vectors @ (point[:-1] * unit).astype(np.float32) + point[-1])

    def cost(flat: Floats) -> tuple[float, Floats]:
        point = flat.reshape(shape)
        value, errors = _cost(values(point), sizes, labels.reshape(len(labels), -1), shares, loss)
        directions, gradient = point[:-1] * unit, (errors.T.astype(np.float32) @ vectors).T
        gradient = np.vstack([(gradient + penalty * directions) * unit, errors.sum(0)])
        return value + penalty * (directions**2).sum() / 2, gradient.ravel()

    start, options = np.zeros(shape).ravel(), {"maxiter": _ITERATIONS}
    point = minimize(cost, start, jac=True, method="L-BFGS-B", options=options).x.reshape(shape)
    raw = (point[:-1] * unit / scale[:, None]).astype(np.float32)
    return Linear(raw, point[-1] - centre @ raw, values(point))


def fit_direction(
    points: Floats,
    sizes: Sizes,
    targets: Floats,
    weights: Floats,
    penalties: Floats | float,
    base: Floats | float = 0.0,
    start: Floats | None = None,
    **options: Any,
) -> Floats:
    """Logistic regression on a few coordinates, added to the scores `base` that the points have."""

    def cost(direction: Floats) -> tuple[float, Floats]:
        value, errors = _cost(base + points @ direction, sizes, targets, weights, "logistic")
        return value + (penalties * direction**2).sum() / 2, errors @ points + penalties * direction

    start = np.zeros(points.shape[1]) if start is None else start
    return np.asarray(minimize(cost, start, jac=True, method="L-BFGS-B", **options).x)


def _cost(
    values: Floats, sizes: Sizes, targets: Floats, weights: Floats, loss: Loss
) -> tuple[float, Floats]:
    """The loss over the bags, and its slope in each of their values."""
    scores, slopes = soft_maxima(values, sizes)
    if loss == "logistic":
        costs, errors = np.logaddexp(0, scores) - targets * scores, expit(scores) - targets
    else:
        short = np.maximum(0, 1 - (signs := 2 * targets - 1) * scores)
        costs, errors = short**2 / 2, -signs * short
    return float((weights * costs).sum()), np.repeat(weights * errors, sizes, axis=0) * slopes
