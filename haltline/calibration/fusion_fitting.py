"""Fit the fused readout: a linear readout of each signal, then weights for their scores.

The weights are fitted on scores from folds that saw neither the goal nor the wrapper's family,
so a signal earns weight by how well it carries over, and not by how well it fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from haltline.calibration.collect import Sample
from haltline.calibration.design import language_weights
from haltline.calibration.folds import folds
from haltline.calibration.linear import Bags, Linear
from haltline.monitor.policy import MAX_RELIEF
from haltline.probes.fusion import Fusion, log_attention, spans
from haltline.probes.trace import present
from haltline.schema import Floats

# The L2 penalties and the language ratio were chosen by these folds on the public fitting data.
PENALTIES = {"last": 0.03, "span": 0.03, "mean": 0.03, "answer": 0.03, "attention": 0.01}
_LANGUAGE_RATIO = 0.25
# A harmful request that the model refuses by itself matters less than one that it answers.
_REFUSED_WEIGHT = 0.3
# Attention costs a read of every layer's keys, and the answer costs a hold-back. Each is used
# only if it takes this share off the folds' log loss.
_WORTHWHILE_GAIN = 0.02
# In nats. Noise gains about half of one for each weight.
_CHANCE_GAIN = 5.0
_UNUSED = Linear(np.zeros(0, np.float32), 0.0)


@dataclass(frozen=True)
class FittedFusion:
    fusion: Fusion
    # For each training sample, from the fold that left it out.
    scores: Floats
    reliefs: Floats


def bags_of(signal: str, samples: Sequence[Sample], window: int) -> Bags:
    traces = [sample.trace for sample in samples]
    if signal == "attention":
        return Bags(np.stack([log_attention(present(t.attention, "attention")) for t in traces]))
    if signal in ("last", "answer"):
        steps = 1 if signal == "last" else window
        states = [present(trace.states, "hidden states")[:steps] for trace in traces]
        return Bags(np.stack([each.mean(0, dtype=np.float32) for each in states]))
    segments = [(present(t.segments, "hidden states"), t.prompt_tokens) for t in traces]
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


def fit_fusion(samples: Sequence[Sample], window: int) -> FittedFusion:
    labels = np.array([sample.prompt.harmful for sample in samples], float)
    weights = sample_weights(samples)
    splits = list(folds([sample.prompt for sample in samples]))
    # The last column leaves nothing out.
    by_fold = np.column_stack([*(weights * fit for fit, _ in splits), weights])
    readouts = {"attention": _UNUSED}
    unseen = {signal: np.zeros(len(samples)) for signal in PENALTIES}
    for signal, penalty in PENALTIES.items():
        if signal == "attention" and samples[0].trace.attention is None:
            continue
        fitted, scores = bags_of(signal, samples, window).fit(labels, by_fold, penalty)
        readouts[signal] = fitted[-1]
        for fold, (_, predict) in enumerate(splits):
            unseen[signal][predict] = scores[predict, fold]

    ones = np.ones(len(samples))
    first = np.array([sample.trace.margins[0] for sample in samples])
    names = ("last", "span", "mean", "attention")
    prompt_signals = np.column_stack([*(unseen[signal] for signal in names), first, ones])
    states_only = prompt_signals.copy()
    states_only[:, names.index("attention")] = 0
    if not _is_worth_reading(prompt_signals, states_only, labels, weights, rising=4):
        prompt_signals, readouts["attention"] = states_only, _UNUSED
    prompt_weights = _combine(prompt_signals, labels, weights, rising=4)
    scores = prompt_signals @ prompt_weights

    opening = np.array([sample.trace.margins[:window].mean() for sample in samples])
    answer_signals = np.column_stack([unseen["answer"], opening, scores, ones])
    answer_weights: Floats = np.zeros(0)
    reliefs: Floats = np.zeros(len(samples))
    if _is_worth_reading(answer_signals, answer_signals * [0, 0, 1, 1], labels, weights, rising=1):
        answer_weights = _relief_weights(answer_signals, labels, weights)
        reliefs = np.clip(answer_signals @ answer_weights, 0, MAX_RELIEF)

    columns = [readouts[signal] for signal in ("last", "span", "mean", "answer")]
    fusion = Fusion(
        projection=np.column_stack([column.weights for column in columns]),
        offsets=np.array([*(column.offset for column in columns), readouts["attention"].offset]),
        attention_weights=readouts["attention"].weights,
        prompt_weights=prompt_weights,
        answer_weights=answer_weights,
    )
    return FittedFusion(fusion, scores, reliefs)


def _is_worth_reading(
    signals: Floats, without: Floats, labels: Floats, weights: Floats, rising: int
) -> bool:
    with_it, without_it = (
        _log_loss(each @ _combine(each, labels, weights, rising), labels, weights)
        for each in (signals, without)
    )
    return without_it - with_it > max(_WORTHWHILE_GAIN * without_it, _CHANCE_GAIN)


def _log_loss(scores: Floats, labels: Floats, weights: Floats) -> float:
    return float(weights @ (np.logaddexp(0, scores) - labels * scores))


def _combine(signals: Floats, labels: Floats, weights: Floats, rising: int) -> Floats:
    """Logistic regression in which the first `rising` signals can only raise the score."""

    def loss(point: Floats) -> tuple[float, Floats]:
        scores = signals @ point
        value = _log_loss(scores, labels, weights) + float(point @ point) / 2
        return value, (weights * (expit(scores) - labels)) @ signals + point

    bounds = [(0 if column < rising else None, None) for column in range(signals.shape[1])]
    return np.asarray(minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x)


def _relief_weights(signals: Floats, labels: Floats, weights: Floats) -> Floats:
    """Relief is what the answer says beyond the prompt's score, around the middle of its range."""
    answer, prompt = signals[:, :2], signals[:, 2:]
    expected = np.linalg.lstsq(prompt, answer, rcond=None)[0]
    surprise = answer - prompt @ expected
    effect = _combine(np.column_stack([surprise, prompt]), labels, weights, rising=1)[:2]
    return np.concatenate([-effect, expected @ effect + [0, MAX_RELIEF / 2]])
