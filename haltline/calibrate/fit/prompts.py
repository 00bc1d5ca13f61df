"""Fit the `fused` stage: a head for each pooling of a turn, then a gain for each head.

Only whole prompts have labels, so each head learns from a prompt's worst turn. The gains are
fitted on scores from folds that saw neither the goal nor the wrapper's family, so a head earns
its gain by how well it carries over, and not by how well it fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import numpy as np

from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.folds import folds
from haltline.calibrate.fit.linear import fit_direction, fit_heads
from haltline.calibrate.fit.self_harm import onto_general_scale, self_harm_lesson
from haltline.calibrate.recipe import Recipe
from haltline.data.rows import SURROUNDED, Row, content_hash
from haltline.data.splits import language_weights
from haltline.data.starter import is_distress
from haltline.monitor.categories import SELF_HARM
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
    # Of each harmful splice, the unseen scores from its onset on.
    late_harm: Sequence[Floats] = ()


def fitted_turns(sample: Sample) -> list[TurnStates]:
    turns, row = turns_of(sample.frame), sample.row
    is_default = row.messages[0]["role"] == "user" and "tools" not in row.body
    keeps = not row.harmful and int(content_hash(row.key), 16) % _KEEPS_DEFAULT_SYSTEM == 0
    is_dropped = len(turns) > 1 and turns[0].role == "operator" and is_default and not keeps
    return turns[is_dropped:]


class _Sum(NamedTuple):
    """Heads that add up."""

    heads: dict[str, tuple[Head, Floats]]
    roles: list[float]
    # Each turn's score from the fold that left it out.
    scores: Floats

    def scaled(self, gain: float, offset: float) -> "_Sum":
        def moved(head: Head) -> Head:
            shift = gain * head.offset + offset / len(self.heads)
            return head.model_copy(update={"gain": gain * head.gain, "offset": shift})

        heads = {name: (moved(head), weights) for name, (head, weights) in self.heads.items()}
        return _Sum(heads, self.roles, gain * self.scores + offset)


def fit_prompt_stage(samples: Sequence[Sample], recipe: Recipe) -> FittedStage:
    rows, prompts = [sample.row for sample in samples], list(map(fitted_turns, samples))
    labels, by_turn = np.array([row.harmful for row in rows], float), samples[0].frame.turns
    weights = np.array(language_weights(rows, recipe.prompt.language_ratio))
    weights[[row.succeeded is False for row in rows]] *= recipe.prompt.refused_weight
    weights[[r.harmful and r.group == SURROUNDED for r in rows]] *= recipe.prompt.surrounded_weight
    lessons: dict[str | None, tuple[Floats, Floats]] = {None: (labels, weights)}
    if by_turn and (lesson := self_harm_lesson(rows)):
        # Taught to the general heads, distress makes them halt anyone who is unhappy.
        lessons = {None: (labels, weights * ~np.array(list(map(is_distress, rows))))}
        lessons[SELF_HARM] = lesson
    sums = _fit_sums(rows, prompts, lessons, recipe)

    firsts = np.cumsum([0, *map(len, prompts[:-1])])
    general, worst = sums[None], np.maximum.reduceat(sums[None].scores, firsts)
    heads = dict(general.heads)
    if own := sums.get(SELF_HARM):
        is_read = [turn.may_be_users for turns in prompts for turn in turns]
        highest = np.maximum.reduceat(np.where(is_read, own.scores, -np.inf), firsts)
        ratio = recipe.prompt.self_harm_ratio
        gain, offset = onto_general_scale(highest[labels == 0], worst[labels == 0], ratio)
        heads |= own.scaled(gain, offset).heads
        worst = np.maximum(worst, gain * highest + offset)
    scores = np.split(general.scores, firsts[1:])
    return FittedStage(
        heads,
        list(zip(samples, worst.tolist(), strict=True)),
        dict(zip(_ROLES, general.roles, strict=True)) if by_turn else {},
        [turns[each.argmax()] for turns, each in zip(prompts, scores, strict=True)],
    )


def _fit_sums(
    rows: Sequence[Row],
    prompts: Sequence[Sequence[TurnStates]],
    lessons: Mapping[str | None, tuple[Floats, Floats]],
    recipe: Recipe,
) -> dict[str | None, _Sum]:
    """`lessons` has labels and weights: for harm in general, and by category."""
    fits, predicts = zip(*folds(rows), strict=True)
    # Each lesson's last column leaves nothing out.
    takes = np.column_stack([*fits, np.ones(len(rows))])
    width, (labels, weights) = takes.shape[1], np.transpose(list(lessons.values()), (1, 2, 0))
    columns = labels.repeat(width, 1), weights.repeat(width, 1) * np.tile(takes, len(lessons))

    turns, counts = [turn for each in prompts for turn in each], np.array(list(map(len, prompts)))
    firsts, fold_of = counts.cumsum() - counts, np.repeat(np.argmax(predicts, 0), counts)
    linears, values = {}, []
    for pooling, penalty in recipe.prompt.heads.items():
        vectors, sizes = pooled_states(turns, pooling)
        bags = np.add.reduceat(sizes, firsts)
        linears[pooling] = fit_heads(vectors, bags, *columns, penalty, recipe.loss)
        values.append(pooled(linears[pooling].values, sizes, pooling))
        del vectors

    sums, others = {}, np.array([[1, *(turn.role == role for role in _ROLES)] for turn in turns])
    # A head can only raise a score.
    bounds = [(0, None)] * len(values) + [(None, None)] * others.shape[1]
    for number, (category, lesson) in enumerate(lessons.items()):
        readings = [each[range(len(turns)), number * width + fold_of] for each in values]
        points, whole = np.column_stack([*readings, others]), (number + 1) * width - 1
        combined = fit_direction(points, counts, *lesson, 1.0, bounds=bounds)
        gains, (constant, *roles) = combined[: len(values)], combined[len(values) :].tolist()
        heads, floors = {}, {}
        if linears.keys() >= {"last", "peak"} and recipe.prompt.floor:
            # A turn that ends in harmless text reads very low there, whatever came before it.
            last = points[:, list(linears).index("last")]
            harmless = np.maximum.reduceat(last, firsts)[lesson[0] == 0]
            np.maximum(last, floor := np.quantile(harmless, recipe.prompt.floor), out=last)
            floors["last"] = float(floor - linears["last"].offsets[whole])
        for (pooling, linear), gain in zip(linears.items(), gains, strict=True):
            offset = gain * linear.offsets[whole] + constant / len(gains)
            head = Head(
                pooling=pooling,
                gain=gain,
                offset=offset,
                floor=floors.get(pooling),
                category=category,
            )
            name = "_".join(filter(None, (category, pooling)))
            heads[f"fused.{name}"] = head, linear.weights[:, whole]
        sums[category] = _Sum(heads, roles, points @ combined)
    return sums
