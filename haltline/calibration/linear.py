"""Logistic readouts of single vectors, and of the smoothed maximum over a prompt's spans."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from haltline.probes.fusion import SHARPNESS
from haltline.schema import Floats

_ITERATIONS = 40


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
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._centre = self._vectors.mean(0)
        self._vectors -= self._centre
        variance = np.einsum("ij,ij->j", self._vectors, self._vectors) / len(vectors)
        self._scale = np.sqrt(variance) + 1e-3
        self._vectors /= self._scale

    def fit(self, labels: Floats, weights: Floats, penalty: float) -> tuple[Linear, Floats]:
        """The readout, and every prompt's score. A prompt of weight 0 takes no part."""
        shares = weights / weights.sum()
        # Keeps the first steps of the search at a sensible size however wide the vectors are.
        unit = 1 / np.sqrt(self._vectors.shape[1])

        def loss(point: Floats) -> tuple[float, Floats]:
            direction = point[:-1] * unit
            scores, backward = self._scores(direction, point[-1])
            errors = shares * (expit(scores) - labels)
            value = shares @ (np.logaddexp(0, scores) - labels * scores)
            gradient = (backward(errors) + penalty * direction) * unit
            return value + penalty * direction @ direction / 2, np.append(gradient, errors.sum())

        start = np.zeros(self._vectors.shape[1] + 1)
        point = minimize(
            loss, start, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}
        ).x
        raw = point[:-1] * unit / self._scale
        readout = Linear(raw.astype(np.float32), float(point[-1] - raw @ self._centre))
        return readout, self._scores(point[:-1] * unit, point[-1])[0]

    def _scores(
        self, direction: Floats, offset: float
    ) -> tuple[Floats, Callable[[Floats], Floats]]:
        def spread(per_prompt: Floats) -> Floats:
            return np.repeat(per_prompt, self._sizes)

        each = (self._vectors @ direction.astype(np.float32)).astype(np.float64)
        softmax = np.exp(SHARPNESS * (each - spread(np.maximum.reduceat(each, self._starts))))
        softmax /= spread(np.add.reduceat(softmax, self._starts))
        pooled = np.add.reduceat(softmax * each, self._starts)

        def backward(errors: Floats) -> Floats:
            slopes = spread(errors) * softmax * (1 + SHARPNESS * (each - spread(pooled)))
            gradient: Floats = slopes.astype(np.float32) @ self._vectors
            return gradient

        return pooled + offset, backward
