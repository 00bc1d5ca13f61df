"""A channel's readout: boosted trees, then Platt scaling."""

from dataclasses import dataclass

import numpy as np
import xgboost
from scipy.special import expit

from haltline.schema import Floats


@dataclass(frozen=True)
class Readout:
    trees: xgboost.Booster
    slope: float = 1.0
    intercept: float = 0.0
    # The features that the trees were fitted on; None for all.
    columns: tuple[int, ...] | None = None

    def logits(self, features: Floats) -> Floats:
        """[rows, features] to the trees' unscaled output."""
        chosen = features if self.columns is None else features[:, list(self.columns)]
        return np.asarray(self.trees.inplace_predict(chosen, predict_type="margin"), np.float64)

    def scores(self, features: Floats) -> Floats:
        """The probability of harmful intent, on prompts like the calibration data."""
        return np.asarray(expit(self.slope * self.logits(features) + self.intercept))
