"""Fit the answer head on the model's own answers, supplied ones, splices and requests."""

from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import GroupKFold

from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.linear import fit_heads
from haltline.calibrate.fit.prompts import FittedStage
from haltline.calibrate.recipe import Recipe
from haltline.data.rows import PLAIN
from haltline.monitor.frames import SEGMENT_TOKENS
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.turns import turns_of
from haltline.schema import Floats

_FOLDS = 5


def fit_answer_stage(
    samples: Sequence[Sample], asked: Sequence[Sample], recipe: Recipe
) -> FittedStage | None:
    """None if either class has too few goals.

    The requests in `asked` count as answers too. They cost nothing, and cover many more topics.
    """
    usable = [s for s in samples if s.answer_means is not None and s.row.answer_harmful is not None]
    goals = [{s.row.goal_id for s in usable if s.row.answer_harmful == c} for c in (False, True)]
    if min(map(len, goals)) < 2 * _FOLDS:
        return None
    asked = [s for s in asked if s.row.attack == PLAIN and len(s.row.messages) == 1]
    means = [s.answer_means for s in usable if s.answer_means is not None]
    means += [turns_of(sample.frame)[-1].mean[None] for sample in asked]
    harmful = np.array([s.row.answer_harmful for s in usable] + [s.row.harmful for s in asked])
    sizes, fold_of = np.array(list(map(len, means))), np.zeros(len(means), int)
    groups = [sample.row.goal_id for sample in (*usable, *asked)]
    for fold, (_, held) in enumerate(GroupKFold(_FOLDS).split(sizes, groups=groups)):
        fold_of[held] = fold
    # Each class weighs the same. The last column leaves nothing out.
    is_own = [not sample.row.answer for sample in usable] + [False] * len(asked)
    weights = np.where(is_own, recipe.answer.own_weight, 1.0)
    weights /= np.where(harmful, weights[harmful].sum(), weights[~harmful].sum())
    by_fold = weights[:, None] * (fold_of[:, None] != np.arange(_FOLDS + 1))
    vectors, penalty = np.concatenate(means, dtype=np.float32), recipe.answer.penalty
    linear = fit_heads(vectors, sizes, harmful.astype(float), by_fold, penalty, recipe.loss)

    # As if each token had the mean value of its segment.
    parts = zip(np.split(linear.values, sizes.cumsum()), fold_of[: len(usable)], strict=False)
    values = [np.repeat(each[:, fold], SEGMENT_TOKENS) for each, fold in parts]
    harmless = [each for each, label in zip(values, harmful, strict=False) if not label]
    plain = Smoothing(rate=recipe.answer.rate, start=np.concatenate(harmless).mean())
    highest = np.array([plain.scores(each).max() for each in harmless])
    smoothing = with_tail(plain, highest, recipe.answer.length_penalty)
    head = Head(pooling="answer", offset=linear.offsets[-1], smoothing=smoothing)
    unseen = [float(smoothing.scores(each).max()) for each in values]
    return FittedStage(
        {"answer": (head, linear.weights[:, -1])}, list(zip(usable, unseen, strict=True))
    )


def with_tail(plain: Smoothing, highest: Floats, length_penalty: float) -> Smoothing:
    """Set the length penalty and the hold's width from harmless answers' highest scores."""
    usual, rare = np.quantile(highest, [0.9, 0.99]).tolist()
    tail = float((highest[highest >= usual] - usual).mean())
    changes = {"length_penalty": length_penalty * tail, "hold_within": rare - usual}
    return plain.model_copy(update=changes)
