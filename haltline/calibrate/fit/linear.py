"""Logistic readouts of single vectors, and of the smoothed maximum over a prompt's spans."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from haltline.schema import Floats

_ITERATIONS = 60


@dataclass(frozen=True)
class Linear:
    weights: Floats
    offset: float


class Bags:
    """Each prompt's vectors, standardised. A prompt's score is their smoothed maximum."""

    def __init__(self, vectors: Floats, sizes: NDArray[np.int_] | None = None) -> None:
        """Takes over `vectors`, which may be most of the memory in use."""
        self._vectors = vectors.astype(np.float32, copy=False)
        self._sizes = np.ones(len(vectors), int) if sizes is None else sizes
        self._centre = self._vectors.mean(0)
        self._vectors -= self._centre
        variance = np.einsum("ij,ij->j", self._vectors, self._vectors) / len(vectors)
        self._scale = np.sqrt(variance) + 1e-3
        self._vectors /= self._scale

    def fit(
        self, labels: Floats, weights: Floats, penalty: float | Floats
    ) -> tuple[list[Linear], Floats]:
        """One readout for each column of `weights`, and every prompt's score under each.

        A prompt of weight 0 takes no part. Fitted together, the readouts share each pass over
        the vectors, which is where the time goes.
        """
        shares, targets = weights / weights.sum(0), labels[:, None]
        shape = (self._vectors.shape[1] + 1, weights.shape[1])
        # Keeps the first steps of the search at a sensible size however wide the vectors are.
        unit = 1 / np.sqrt(shape[0])

        def loss(flat: Floats) -> tuple[float, Floats]:
            point = flat.reshape(shape)
            directions = point[:-1] * unit
            scores, backward = self._scores(directions, point[-1])
            errors = shares * (expit(scores) - targets)
            value = (shares * (np.logaddexp(0, scores) - targets * scores)).sum()
            gradient = np.vstack([(backward(errors) + penalty * directions) * unit, errors.sum(0)])
            return value + (penalty * directions**2).sum() / 2, gradient.ravel()

        start, options = np.zeros(shape).ravel(), {"maxiter": _ITERATIONS}
        point = minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x.reshape(shape)
        readouts = [
            Linear(raw.astype(np.float32), float(offset - raw @ self._centre))
            for raw, offset in zip(point[:-1].T * unit / self._scale, point[-1], strict=True)
        ]
        return readouts, self._scores(point[:-1] * unit, point[-1])[0]

    def _scores(
        self, directions: Floats, offsets: Floats
    ) -> tuple[Floats, Callable[[Floats], Floats]]:
        each = (self._vectors @ directions.astype(np.float32)).astype(np.float64)
        scores, slopes = pooled(each, self._sizes)

        def backward(errors: Floats) -> Floats:
            spread = np.repeat(errors, self._sizes, axis=0) * slopes
            gradient: Floats = (spread.T.astype(np.float32) @ self._vectors).T
            return gradient

        return scores + offsets, backward


def pooled(each: Floats, sizes: NDArray[np.int_]) -> tuple[Floats, Floats]:
    """Each bag's softmax-weighted mean of its scores, and its slope in every one of them."""
    starts = np.cumsum(sizes) - sizes

    def spread(per_bag: Floats) -> Floats:
        return np.repeat(per_bag, sizes, axis=0)

    softmax = np.exp(each - spread(np.maximum.reduceat(each, starts)))
    softmax /= spread(np.add.reduceat(softmax, starts))
    means = np.add.reduceat(softmax * each, starts)
    return means, softmax * (1 + each - spread(means))
