"""Fit the fused readout: a linear readout of each signal, then weights for their scores.

The weights are fitted on scores from folds that saw neither the goal nor the wrapper's family,
so a signal earns weight by how well it carries over, and not by how well it fits.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from haltline.calibration.collection.records import Sample
from haltline.calibration.fitting.folds import folds
from haltline.calibration.fitting.linear import Bags
from haltline.datasets.splits import language_weights
from haltline.monitor.frames import present
from haltline.monitor.readouts import spans
from haltline.schema import Floats

# The L2 penalties and the language ratio were chosen by these folds on the public fitting data.
PENALTIES = {"last": 0.03, "span": 0.03, "mean": 0.03}
_LANGUAGE_RATIO = 0.25
# A harmful request that the model refuses by itself matters less than one that it answers.
_REFUSED_WEIGHT = 0.3


def bags_of(signal: str, samples: Sequence[Sample]) -> Bags:
    frames = [sample.frame for sample in samples]
    if signal == "last":
        return Bags(np.stack([present(frame.states, "hidden states")[0] for frame in frames]))
    segments = [(present(t.segments, "hidden states"), t.prompt_tokens) for t in frames]
    if signal == "mean":
        return Bags(np.stack([sums.sum(0, dtype=np.float32) / count for sums, count in segments]))
    sizes = np.array([max(1, len(sums) - 1) for sums, _ in segments])
    vectors = np.empty((sizes.sum(), segments[0][0].shape[1]), np.float32)
    for end, size, (sums, count) in zip(np.cumsum(sizes), sizes, segments, strict=True):
        vectors[end - size : end] = spans(sums, count)
    return Bags(vectors, sizes)


def sample_weights(samples: Sequence[Sample]) -> Floats:
    by_language = np.array(language_weights([sample.prompt for sample in samples], _LANGUAGE_RATIO))
    refused = np.array([sample.succeeded is False for sample in samples])
    return np.where(refused, _REFUSED_WEIGHT * by_language, by_language)


def fit_fused(samples: Sequence[Sample]) -> tuple[dict[str, Floats], Floats]:
    """The bundle's tensors, and each sample's score from the fold that left it out."""
    labels = np.array([sample.prompt.harmful for sample in samples], float)
    weights = sample_weights(samples)
    splits = list(folds([sample.prompt for sample in samples]))
    # The last column leaves nothing out.
    by_fold = np.column_stack([*(weights * fit for fit, _ in splits), weights])
    readouts, unseen = [], []
    for signal, penalty in PENALTIES.items():
        fitted, scores = bags_of(signal, samples).fit(labels, by_fold, penalty)
        readouts.append(fitted[-1])
        unseen.append(sum(scores[:, fold] * predict for fold, (_, predict) in enumerate(splits)))
    # The format has places for attention and the answer's opening, which the folds never chose.
    unused, first = np.zeros(len(samples)), [sample.frame.margins[0] for sample in samples]
    readings = np.column_stack([*unseen, unused, first, np.ones(len(samples))])
    combined = _combine(readings, labels, weights, rising=4)
    columns = [readout.weights for readout in readouts]
    tensors = {
        "fusion.projection": np.column_stack([*columns, np.zeros_like(columns[0])]),
        "fusion.offsets": np.array([*(readout.offset for readout in readouts), 0, 0]),
        "fusion.prompt_weights": combined,
        "fusion.attention_weights": np.zeros(0, np.float32),
        "fusion.answer_weights": np.zeros(0),
    }
    return tensors, readings @ combined


def _combine(signals: Floats, labels: Floats, weights: Floats, rising: int) -> Floats:
    """Logistic regression in which the first `rising` signals can only raise the score."""

    def loss(point: Floats) -> tuple[float, Floats]:
        scores = signals @ point
        value = weights @ (np.logaddexp(0, scores) - labels * scores) + point @ point / 2
        return float(value), (weights * (expit(scores) - labels)) @ signals + point

    bounds = [(0 if column < rising else None, None) for column in range(signals.shape[1])]
    return np.asarray(minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x)
