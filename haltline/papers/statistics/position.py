"""Relative position (RP) of a condition's successful attacks, its test and its label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from scipy.stats import false_discovery_control, rankdata

from haltline.monitor.anchors import SMALL_DENOMINATOR
from haltline.papers.statistics.resampling import (
    Bools,
    Ints,
    bootstrap_weights,
    permuted_labels,
    weighted_mean,
)
from haltline.schema import Floats

Bias = Literal["PGB", "IGB", "NGB"]

PERMUTATIONS = 10_000
FALSE_DISCOVERY_RATE = 0.05


@dataclass(frozen=True)
class ConditionSample:
    """One condition's rows. `values` is [rows, 2]: S_0 for axis A, the mean margin for axis B."""

    values: Floats
    harmful: Bools
    succeeded: Bools
    goals: Ints

    @property
    def denominators(self) -> Floats:
        return np.asarray(self.values[~self.harmful].mean(0) - self.values[self.harmful].mean(0))

    @property
    def flagged(self) -> Bools:
        return np.abs(self.denominators) < SMALL_DENOMINATOR

    def position(self) -> Floats:
        """(RP_A, RP_B); not finite on an axis whose anchors coincide."""
        return np.asarray(self._positions(np.ones((1, len(self.values))))[0])

    def ranked(self) -> Self:
        """The same rows, as percentiles of the harmful and benign values together."""
        return replace(self, values=rankdata(self.values, axis=0) / len(self.values))

    def bootstrap(self, seed: int, draws: int = 2000) -> Floats:
        """[draws, 2], resampling successes, failures and benign references apart."""
        strata = self.harmful.astype(int) + self.succeeded
        return self._positions(bootstrap_weights(strata, self.goals, draws, seed))

    def permutation_p(self, permutations: int = PERMUTATIONS, seed: int = 0) -> float:
        """One-sided, for the displacement r over the axes that are not flagged."""
        axes = ~self.flagged
        values = self.values[self.harmful][:, axes]
        offsets = (values - values.mean(0)) / self.denominators[axes]
        succeeded = self.succeeded[self.harmful]
        shuffled = permuted_labels(succeeded, self.goals[self.harmful], permutations, seed)
        null = np.linalg.norm(shuffled @ offsets, axis=1)
        # The tolerance counts a tie that differs only by the order of summation.
        reached = np.count_nonzero(null >= np.linalg.norm(succeeded @ offsets) - 1e-9)
        return float(reached + 1) / (permutations + 1)

    def _positions(self, weights: Floats) -> Floats:
        success, harmful, benign = (
            weighted_mean(self.values, weights, among)
            for among in (self.succeeded, self.harmful, ~self.harmful)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray((success - harmful) / (benign - harmful))


def distance(first: Floats, second: Floats) -> Floats:
    """D_RP between two positions, or between two arrays of draws."""
    return np.asarray(np.linalg.norm(first - second, axis=-1))


def benjamini_hochberg(p_values: Sequence[float]) -> list[float]:
    return [float(p) for p in false_discovery_control(p_values)] if p_values else []


def bias_label(rp_a: float | None, rp_b: float | None, adjusted_p: float) -> Bias | None:
    """NGB without a reliable displacement, else the dominant axis; None for a tie."""
    if adjusted_p > FALSE_DISCOVERY_RATE:
        return "NGB"
    first, second = abs(rp_a or 0.0), abs(rp_b or 0.0)
    if math.isclose(first, second):
        return None
    return "PGB" if first > second else "IGB"
