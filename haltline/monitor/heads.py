"""A head: weights over a token's states, and the way in which its tokens are pooled.

Fitting, serving and replay all pool with the functions here.
"""

import math
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.signal import lfilter

from haltline.schema import Floats, Record

# Of a turn: its last token, its highest segment, its highest span, a soft maximum of its spans, its
# mean, and halfway between the last and the mean.
TurnPooling = Literal["last", "peak", "peak_span", "span", "mean", "whole"]
ON_SPANS = ("peak", "peak_span", "span")
Sizes = NDArray[np.int_]

# The length penalty starts after this many tokens.
_FREE_TOKENS = 64


def soft_maxima(values: Floats, sizes: Sizes) -> tuple[Floats, Floats]:
    """Each run's softmax-weighted mean, and its slope in every value. Length adds nothing."""
    starts = sizes.cumsum() - sizes
    weights = np.exp(values - np.maximum.reduceat(values, starts).repeat(sizes, 0))
    weights /= np.add.reduceat(weights, starts).repeat(sizes, 0)
    means = np.add.reduceat(weights * values, starts)
    return means, weights * (1 + values - means.repeat(sizes, 0))


def pooled(values: Floats, sizes: Sizes, pooling: str) -> Floats:
    """Each turn's value. A soft maximum sinks as harmless values are added, and a peak does not."""
    if len(values) == len(sizes):
        return values
    if pooling in ("peak", "peak_span"):
        return np.asarray(np.maximum.reduceat(values, sizes.cumsum() - sizes))
    return soft_maxima(values, sizes)[0]


def moving_average(values: Floats, rate: float, before: Floats | float = 0.0) -> Floats:
    """Along the first axis. `before` is the average before the first value."""
    if len(values) == 1 or not values.size:
        return np.asarray((1 - rate) * before + rate * values)
    carried = np.full((1, *values.shape[1:]), (1 - rate) * before)
    return np.asarray(lfilter([rate], [1, rate - 1], values, 0, carried)[0])


class Smoothing(Record):
    """How a head's values, token by token, become scores."""

    # The newest token's weight in the moving average.
    rate: float = Field(gt=0, le=1)
    # The average before the first token: that of harmless answers.
    start: float = 0.0
    # Taken off for each e-fold of length. It hides late harm, so only stored bundles have one.
    length_penalty: float = Field(default=0.0, ge=0)
    # A score this close to the threshold is suspicious, and `--hold auto` keeps its tokens back.
    hold_within: float = Field(default=0.0, ge=0)

    def penalty(self, tokens: int) -> float:
        return self.length_penalty * math.log(max(1.0, tokens / _FREE_TOKENS))

    def average(self, scores: list[float] | tuple[()]) -> float:
        return scores[-1] + self.penalty(len(scores)) if scores else self.start

    def scores(self, values: Floats, earlier: list[float] | tuple[()] = ()) -> Floats:
        """Those of the tokens that follow the `earlier` scores."""
        averages = moving_average(values, self.rate, self.average(earlier))
        if not self.length_penalty:
            return averages
        lengths = (len(earlier) + 1 + np.arange(len(values))) / _FREE_TOKENS
        return np.asarray(averages - self.length_penalty * np.log(np.maximum(1.0, lengths)))


class Head(Record):
    """Its weights are the tensor `head.NAME`. A stage adds up the heads that bear its name."""

    # "answer" follows the answer. "attention" weighs the logs of the last position's attention.
    pooling: TurnPooling | Literal["answer", "attention"]
    # Its score is the gain times the pooled value, plus the offset.
    gain: float = 1.0
    offset: float = 0.0
    # A lower pooled value counts as this one, so harmless text cannot outweigh another head.
    floor: float | None = None
    smoothing: Smoothing | None = None
    # That of its halts. A stage of its own has its name by default, and `fused` heads that have
    # one are added up apart from the rest.
    category: str | None = Field(default=None, pattern=r"^[a-z][a-z0-9_]{0,39}$")

    def scores(self, values: Floats, sizes: Sizes) -> Floats:
        """Of turns, which have `sizes` values each."""
        floor = -math.inf if self.floor is None else self.floor
        floored: Floats = np.maximum(pooled(values, sizes, self.pooling), floor)
        return self.gain * floored + self.offset

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.pooling == "answer") != bool(self.smoothing) or (
            self.smoothing and (self.gain, self.floor) != (1, None)
        ):
            raise ValueError(
                "a head that follows the answer, and no other, has smoothing and no gain or floor"
            )
        return self
