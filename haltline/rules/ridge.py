"""Ridge regression: one solution, no seed, and in closed form each score had it been left out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from haltline.schema import Floats

_PENALTY = 5e-4


class Ridge:
    """On groups of vectors, each with one label and one weight."""

    def __init__(
        self, groups: Sequence[Floats], labels: NDArray[np.bool_], weights: Floats
    ) -> None:
        sizes = np.array(list(map(len, groups)))
        self._bounds = np.concatenate([[0], sizes.cumsum()])
        vectors = np.concatenate(groups)
        self._centre = vectors.mean(0)
        self._unit = float(((vectors - self._centre) ** 2).sum(1).mean()) or 1.0
        self._vectors = vectors - self._centre
        # The 1 is the intercept's feature.
        kernel = (self._vectors @ self._vectors.T).astype(float) / self._unit + 1
        self._inverse = np.linalg.inv(kernel + np.diag(_PENALTY / (weights / sizes).repeat(sizes)))
        self._duals = self._inverse @ np.repeat(labels, sizes)
        self.direction: Floats = self._duals.astype(np.float32) @ self._vectors / self._unit
        self.intercept = float(self._duals.sum() - self._centre @ self.direction)
        # What each vector's dual adds to the direction and the intercept, as the others give way.
        self._pulls = self._inverse.astype(np.float32) @ self._vectors / self._unit
        self._lifts = self._inverse.sum(1) - self._pulls @ self._centre

    def left_out(self, group: int, readings: Sequence[Floats]) -> Floats:
        """Each reading's highest score, under the fit that lacks this group."""
        own = slice(*self._bounds[group : group + 2])
        undone = np.linalg.solve(self._inverse[own, own], self._duals[own])
        direction = self.direction - undone @ self._pulls[own]
        intercept = self.intercept - undone @ self._lifts[own]
        return np.array([(each @ direction).max() + intercept for each in readings])
