"""Fit the `fused` stage: a head for each pooling of a turn, then a gain for each head.

Only whole prompts have labels, so each head learns from a prompt's worst turn. The gains are
fitted on scores from folds that saw neither the goal nor the wrapper's family, so a head earns
its gain by how well it carries over, and not by how well it fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.folds import folds
from haltline.calibrate.fit.linear import fit_direction, fit_heads
from haltline.calibrate.recipe import Recipe
from haltline.data.rows import content_hash
from haltline.data.splits import language_weights
from haltline.monitor.frames import Role
from haltline.monitor.heads import Head, pooled
from haltline.monitor.turns import TurnStates, pooled_states, turns_of
from haltline.schema import Floats

# The user's is the baseline.
_ROLES: tuple[Role, ...] = tuple(role for role in get_args(Role) if role != "user")
# The template's own system prompt is the same in every row, so one row in this many keeps it.
_KEEPS_DEFAULT_SYSTEM = 50


@dataclass(frozen=True)
class FittedStage:
    heads: dict[str, tuple[Head, Floats]]
    # Each sample, with its score from the fold that left it out.
    unseen: list[tuple[Sample, float]]
    roles: dict[Role, float] = field(default_factory=dict)
    # Each sample's turn that scored highest.
    worst_turns: Sequence[TurnStates] = ()


def fitted_turns(sample: Sample) -> list[TurnStates]:
    turns, row = turns_of(sample.frame), sample.row
    is_default = row.messages[0]["role"] == "user" and "tools" not in row.body
    keeps = not row.harmful and int(content_hash(row.key), 16) % _KEEPS_DEFAULT_SYSTEM == 0
    is_dropped = len(turns) > 1 and turns[0].role == "operator" and is_default and not keeps
    return turns[is_dropped:]


def fit_prompt_stage(samples: Sequence[Sample], recipe: Recipe) -> FittedStage:
    rows, prompts = [sample.row for sample in samples], list(map(fitted_turns, samples))
    labels = np.array([row.harmful for row in rows], float)
    weights = np.array(language_weights(rows, recipe.prompt.language_ratio))
    weights[[row.succeeded is False for row in rows]] *= recipe.prompt.refused_weight
    fits, predicts = zip(*folds(rows), strict=True)
    # The last column leaves nothing out.
    by_fold = weights[:, None] * np.column_stack([*fits, np.ones(len(rows))])

    turns, counts = [turn for each in prompts for turn in each], np.array(list(map(len, prompts)))
    firsts, fold_of = counts.cumsum() - counts, np.repeat(np.argmax(predicts, 0), counts)
    linears, readings = {}, []
    for pooling, penalty in recipe.prompt.heads.items():
        vectors, sizes = pooled_states(turns, pooling)
        bags = np.add.reduceat(sizes, firsts)
        linears[pooling] = fit_heads(vectors, bags, labels, by_fold, penalty, recipe.loss)
        readings.append(pooled(linears[pooling].values, sizes, pooling)[range(len(turns)), fold_of])
        del vectors

    others = [[1, *(turn.role == role for role in _ROLES)] for turn in turns]
    points = np.column_stack([*readings, others])
    # A head can only raise a score.
    bounds = [(0, None)] * len(readings) + [(None, None)] * len(others[0])
    combined = fit_direction(points, counts, labels, weights, 1.0, bounds=bounds)
    gains, (constant, *roles) = combined[: len(readings)], combined[len(readings) :].tolist()
    heads = {}
    for (pooling, linear), gain in zip(linears.items(), gains, strict=True):
        offset = gain * linear.offsets[-1] + constant / len(gains)
        head = Head(pooling=pooling, gain=gain, offset=offset)
        heads[f"fused.{pooling}"] = head, linear.weights[:, -1]
    scores = np.split(points @ combined, firsts[1:])
    return FittedStage(
        heads,
        [(sample, float(each.max())) for sample, each in zip(samples, scores, strict=True)],
        dict(zip(_ROLES, roles, strict=True)) if samples[0].frame.turns else {},
        [own[each.argmax()] for own, each in zip(prompts, scores, strict=True)],
    )
