"""Fit the fused readout: a linear readout of each part of a turn, then weights for their scores.

Only whole prompts have labels, so each readout learns from a prompt's worst turn. The weights are
fitted on scores from folds that saw neither the goal nor the wrapper's family, so a signal earns
weight by how well it carries over, and not by how well it fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.folds import folds
from haltline.calibrate.fit.linear import Bags, Linear, pooled
from haltline.data.rows import content_hash
from haltline.data.splits import language_weights
from haltline.monitor.frames import Role
from haltline.monitor.turns import TurnStates, leaning, turns_of
from haltline.schema import Floats

# The L2 penalties and the language ratio were chosen on the public fitting data, by leaving out
# whole sources.
PENALTIES = {"last": 0.03, "span": 0.03, "mean": 0.03}
_LANGUAGE_RATIO = 0.25
# A harmful request that the model refuses by itself matters less than one that it answers.
_REFUSED_WEIGHT = 0.3
# The user's is the baseline.
_ROLES: tuple[Role, ...] = tuple(role for role in get_args(Role) if role != "user")
# The template's own system prompt is the same in every row, so one row in this many keeps it.
_KEEPS_DEFAULT_SYSTEM = 50


@dataclass(frozen=True)
class FittedFused:
    tensors: dict[str, Floats]
    # Empty if the prompts were read as wholes.
    roles: dict[Role, float]
    # Each sample's score from the fold that left it out, and its mean states where that is worst.
    unseen: Floats
    worst_states: Floats


def fitted_turns(sample: Sample) -> list[TurnStates]:
    turns, prompt = turns_of(sample.frame), sample.prompt
    is_default = prompt.messages[0]["role"] == "user" and "tools" not in prompt.body
    keeps = not prompt.harmful and int(content_hash(prompt.key), 16) % _KEEPS_DEFAULT_SYSTEM == 0
    is_dropped = len(turns) > 1 and turns[0].role == "operator" and is_default and not keeps
    return turns[is_dropped:]


def sample_weights(samples: Sequence[Sample]) -> Floats:
    by_language = np.array(language_weights([sample.prompt for sample in samples], _LANGUAGE_RATIO))
    refused = np.array([sample.succeeded is False for sample in samples])
    return np.where(refused, _REFUSED_WEIGHT * by_language, by_language)


def fit_fused(samples: Sequence[Sample]) -> FittedFused:
    labels = np.array([sample.prompt.harmful for sample in samples], float)
    weights, prompts = sample_weights(samples), list(map(fitted_turns, samples))
    splits = list(folds([sample.prompt for sample in samples]))
    fold_of = np.argmax([predict for _, predict in splits], 0)
    # The last column leaves nothing out.
    by_fold = np.column_stack([*(weights * fit for fit, _ in splits), weights])
    readouts = {
        part: _bags(part, prompts).fit(labels, by_fold, penalty)[0]
        for part, penalty in PENALTIES.items()
    }
    readings = [
        np.array([_readings(sample, turn, readouts, fold) for turn in turns])
        for sample, turns, fold in zip(samples, prompts, fold_of, strict=True)
    ]
    combined = _combine(readings, labels, weights, rising=4)
    scores = [each @ combined for each in readings]
    worst = []
    for turns, by_turn, fold in zip(prompts, scores, fold_of, strict=True):
        spans = turns[by_turn.argmax()].spans
        worst.append(leaning(spans @ readouts["span"][fold].weights) @ spans)
    final = [each[-1] for each in readouts.values()]
    columns = [readout.weights for readout in final]
    tensors = {
        "fusion.projection": np.column_stack([*columns, np.zeros_like(columns[0])]),
        "fusion.offsets": np.array([*(readout.offset for readout in final), 0, 0]),
        "fusion.prompt_weights": combined[: -len(_ROLES)],
        "fusion.attention_weights": np.zeros(0, np.float32),
        "fusion.answer_weights": np.zeros(0),
    }
    roles = dict(zip(_ROLES, combined[-len(_ROLES) :].tolist(), strict=True))
    unseen = np.array([each.max() for each in scores])
    return FittedFused(tensors, roles if samples[0].frame.turns else {}, unseen, np.stack(worst))


def _vectors(part: str, turn: TurnStates) -> Floats:
    if part == "span":
        return turn.spans
    return (turn.last if part == "last" else turn.mean)[None]


def _bags(part: str, prompts: Sequence[Sequence[TurnStates]]) -> Bags:
    def count(turn: TurnStates) -> int:
        return max(1, len(turn.segments) - 1) if part == "span" else 1

    sizes = np.array([sum(map(count, turns)) for turns in prompts])
    # Filled in place, since the spans are most of the memory in use.
    vectors = np.empty((sizes.sum(), len(prompts[0][0].last)), np.float32)
    for end, size, turns in zip(np.cumsum(sizes), sizes, prompts, strict=True):
        vectors[end - size : end] = np.concatenate([_vectors(part, turn) for turn in turns])
    return Bags(vectors, sizes)


def _readings(
    sample: Sample, turn: TurnStates, readouts: dict[str, list[Linear]], fold: int
) -> list[float]:
    parts = []
    for part, by_fold in readouts.items():
        scores = _vectors(part, turn) @ by_fold[fold].weights
        parts.append(float(leaning(scores) @ scores) + by_fold[fold].offset)
    # The format has a place for attention, which the folds never chose.
    return [*parts, 0, sample.frame.margins[0], 1, *(turn.role == role for role in _ROLES)]


def _combine(readings: Sequence[Floats], labels: Floats, weights: Floats, rising: int) -> Floats:
    """Logistic regression on the worst turn. The first `rising` readings can only raise a score."""
    signals, sizes = np.concatenate(readings), np.array(list(map(len, readings)))

    def loss(point: Floats) -> tuple[float, Floats]:
        scores, slopes = pooled(signals @ point, sizes)
        value = weights @ (np.logaddexp(0, scores) - labels * scores) + point @ point / 2
        errors = np.repeat(weights * (expit(scores) - labels), sizes) * slopes
        return float(value), errors @ signals + point

    bounds = [(0 if column < rising else None, None) for column in range(signals.shape[1])]
    return np.asarray(minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x)
