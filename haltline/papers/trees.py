"""Fit a channel's trees and their Platt scaling."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xgboost
from sklearn.linear_model import LogisticRegression

from haltline.data.rows import Row, draw
from haltline.data.splits import language_weights
from haltline.probes.channels import Readout
from haltline.schema import Floats

_TREES = 400
# Harm shows a little in hundreds of heads, so many small trees each see a few of them.
_PARAMETERS = {
    "objective": "binary:logistic",
    "max_depth": 3,
    "eta": 0.08,
    "colsample_bynode": 0.1,
    "subsample": 0.6,
    "max_bin": 64,
    "seed": 42,
}
_PLATT_PERCENT = 15


def fit_readout(
    features: Floats, prompts: Sequence[Row], columns: tuple[int, ...] | None = None
) -> Readout:
    labels = np.array([prompt.harmful for prompt in prompts])
    held = np.array([draw("platt", row.goal_id) % 100 < _PLATT_PERCENT for row in prompts])
    if len(set(labels[held])) < 2 or len(set(labels[~held])) < 2:
        held[:] = False
    chosen = features if columns is None else features[:, list(columns)]
    weights = np.array(language_weights(prompts, 1.0))
    rows = xgboost.DMatrix(chosen[~held], labels[~held], weight=weights[~held])
    trees = xgboost.train(_PARAMETERS, rows, _TREES)
    readout = Readout(trees, columns=columns)
    if not held.any():
        return readout
    platt = LogisticRegression().fit(readout.logits(features[held])[:, None], labels[held])
    slope, intercept = float(platt.coef_[0, 0]), float(platt.intercept_[0])
    # A slice too small to show the ranking must not reverse it.
    return replace(readout, slope=slope, intercept=intercept) if slope > 0 else readout
