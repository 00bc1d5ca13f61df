"""The goal-clustered bootstrap and permutation, as matrices, so that no loop runs per draw."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from haltline.schema import Floats

Bools = NDArray[np.bool_]
Ints = NDArray[np.integer[Any]]


def bootstrap_weights(
    strata: Bools | Ints, goals: Ints, draws: int = 1000, seed: int = 0
) -> Floats:
    """[draws, rows]: how often each row is drawn.

    A goal's rows are drawn together, within their stratum. Strata that share a goal are drawn as
    one: holding their mix fixed would hide how goals differ, and narrow the interval.
    """
    rng = np.random.default_rng(seed)
    distinct, goal_of_row = np.unique(goals, return_inverse=True)
    patterns = np.zeros(len(distinct), np.int64)
    np.bitwise_or.at(patterns, goal_of_row, 1 << strata.astype(np.int64))
    shared = np.bitwise_or.reduce(patterns[patterns & (patterns - 1) > 0])
    patterns[patterns & shared > 0] = shared
    counts = np.empty((draws, len(distinct)))
    for pattern in np.unique(patterns):
        members = np.flatnonzero(patterns == pattern)
        size = len(members)
        picks = rng.integers(size, size=(draws, size)) + size * np.arange(draws)[:, None]
        counts[:, members] = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
    weights = counts[:, goal_of_row]
    # The rare draw that lacks a stratum has no statistic, so another takes its place.
    whole = (weights @ (strata[:, None] == np.unique(strata))).all(1)
    return np.asarray(weights[np.resize(np.flatnonzero(whole), draws)])


def permuted_labels(labels: Bools, goals: Ints, draws: int, seed: int = 0) -> Bools:
    """[draws, rows]: goals swap their labels whole, among goals with as many rows."""
    rng = np.random.default_rng(seed)
    order = np.argsort(goals, kind="stable")
    _, starts, sizes = np.unique(goals[order], return_index=True, return_counts=True)
    permuted = np.empty((draws, len(labels)), bool)
    for size in np.unique(sizes):
        rows = order[starts[sizes == size][:, None] + np.arange(size)]
        donors = rng.permuted(np.tile(np.arange(len(rows)), (draws, 1)), axis=1)
        permuted[:, rows] = labels[rows][donors]
    return permuted


def weighted_mean(values: Floats | Bools, weights: Floats, among: Bools) -> Floats:
    """For each row of `weights`, the mean of the values that `among` selects."""
    chosen = weights[:, among]
    return np.asarray((chosen / chosen.sum(1, keepdims=True)) @ values[among])


def goal_folds(labels: Bools, goals: Ints, folds: int = 5, seed: int = 0) -> list[Bools]:
    """Each fold's rows. A goal stays in one, and goals with a positive row are dealt evenly."""
    distinct, goal_of_row = np.unique(goals, return_inverse=True)
    positive = np.bincount(goal_of_row, labels) / np.bincount(goal_of_row)
    order = np.lexsort((np.random.default_rng(seed).random(len(distinct)), positive))
    fold_of_row = (np.argsort(order) % folds)[goal_of_row]
    return [fold_of_row == fold for fold in np.unique(fold_of_row)]
