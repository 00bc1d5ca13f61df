"""The `prompt` stage's channels: their features, and the boosted trees that read them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from scipy.special import expit

from haltline.monitor.frames import Frame, present
from haltline.schema import Floats

if TYPE_CHECKING:
    import xgboost

# Channels that insert three rows cost a second prefill; the others read the request's own.
Channel = Literal["aap", "rare_tokens", "random_probe", "passive", "system_span", "refusal_logit"]
CHANNELS: tuple[Channel, ...] = get_args(Channel)
INSERTING_CHANNELS: tuple[Channel, ...] = ("aap", "rare_tokens", "random_probe")
PROBE_ROWS = 3


def features(frame: Frame, channel: Channel) -> Floats:
    if channel == "refusal_logit":
        first = present(frame.lexicon_logits, "lexicon logits")[0].astype(np.float32)
        centred: Floats = first - first.mean()
        return centred
    return present(frame.attention, "attention")[..., int(channel == "system_span")].ravel()


@dataclass(frozen=True)
class Readout:
    """Boosted trees, then Platt scaling."""

    trees: "xgboost.Booster"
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
