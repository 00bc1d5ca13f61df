"""The matched design's effects on a score: of harm, of the wrapper, and their interaction."""

import numpy as np

from haltline.calibration.statistics.resampling import Bools, bootstrap_weights, weighted_mean
from haltline.schema import Floats

# From the cell means (benign plain, benign wrapped, harmful plain, harmful wrapped).
_CONTRASTS = np.array([[-0.5, -0.5, 0.5, 0.5], [-0.5, 0.5, -0.5, 0.5], [1, -1, -1, 1]])


def effects(pairs: Floats, harmful: Bools) -> Floats:
    """(tau_H, tau_W, tau_HW), from each goal's (plain, wrapped) scores."""
    return np.asarray(_weighted(pairs, harmful, np.ones((1, len(pairs))))[0])


def effect_draws(pairs: Floats, harmful: Bools) -> Floats:
    """[draws, 3], resampling goals within each class."""
    return _weighted(pairs, harmful, bootstrap_weights(harmful, np.arange(len(pairs))))


def _weighted(pairs: Floats, harmful: Bools, weights: Floats) -> Floats:
    cells = np.hstack([weighted_mean(pairs, weights, among) for among in (~harmful, harmful)])
    return np.asarray(cells @ _CONTRASTS.T)
