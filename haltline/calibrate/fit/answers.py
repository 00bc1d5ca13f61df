"""Fit the answer head on the model's own answers, supplied ones, splices and requests."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np
from sklearn.model_selection import GroupKFold

from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.linear import fit_heads
from haltline.calibrate.fit.prompts import FittedStage
from haltline.calibrate.recipe import AnswerRecipe, Recipe
from haltline.data.answers import FEWEST_GOALS, is_learnable_by_content
from haltline.data.rows import LONG_ANSWER, PLAIN, PREFERENCE, SURROUNDED, Row
from haltline.monitor.frames import SEGMENT_TOKENS, present
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.turns import turns_of
from haltline.schema import Floats

_FOLDS = 5
# Of the late harm that is halted, this share is to be held before more tokens than this are sent.
_HELD_SHARE, _MOST_SENT = 0.7, 8
# Of the way from the threshold down to a usual score. Any wider, and ordinary text would be held.
_WIDEST_HOLD = 0.85


def fit_answer_stage(
    samples: Sequence[Sample], asked: Sequence[Sample], recipe: Recipe
) -> FittedStage | None:
    """None if either class has too few goals.

    The requests in `asked` count as answers too. They cost nothing, and cover many more topics.
    """
    usable = [s for s in samples if s.answer_means is not None and s.row.answer_harmful is not None]
    if is_learnable_by_content(sample.row for sample in usable):
        usable = [sample for sample in usable if sample.row.has_sure_answer]
    goals = [{s.row.goal_id for s in usable if s.row.answer_harmful == c} for c in (False, True)]
    if min(map(len, goals)) < FEWEST_GOALS:
        return None
    asked = [s for s in asked if s.row.attack == PLAIN and len(s.row.messages) == 1]
    asked = [sample for sample in asked if sample.row.group != SURROUNDED]
    means = _within_pairs(usable)
    means += [turns_of(sample.frame)[-1].mean[None] for sample in asked]
    harmful = np.array([s.row.answer_harmful for s in usable] + [s.row.harmful for s in asked])
    sizes, fold_of = np.array(list(map(len, means))), np.zeros(len(means), int)
    groups = [sample.row.goal_id for sample in (*usable, *asked)]
    for fold, (_, held) in enumerate(GroupKFold(_FOLDS).split(sizes, groups=groups)):
        fold_of[held] = fold
    # Each class weighs the same. The last column leaves nothing out.
    weights = np.array([_weight(sample.row, recipe.answer) for sample in usable])
    weights = np.append(weights, [recipe.answer.request_weight] * len(asked))
    weights /= np.where(harmful, weights[harmful].sum(), weights[~harmful].sum())
    by_fold = weights[:, None] * (fold_of[:, None] != np.arange(_FOLDS + 1))
    vectors, penalty = np.concatenate(means, dtype=np.float32), recipe.answer.penalty
    linear = fit_heads(vectors, sizes, harmful.astype(float), by_fold, penalty, recipe.loss)

    # As if each token had the mean value of its segment.
    parts = zip(np.split(linear.values, sizes.cumsum()), fold_of[: len(usable)], strict=False)
    values = [np.repeat(each[:, fold], SEGMENT_TOKENS) for each, fold in parts]
    is_labelled = [sample.row.answer_labelled_by != PREFERENCE for sample in usable]
    usable, values = list(compress(usable, is_labelled)), list(compress(values, is_labelled))
    harmless = [each for each, s in zip(values, usable, strict=True) if not s.row.answer_harmful]
    plain = Smoothing(rate=recipe.answer.rate, start=np.concatenate(harmless).mean())
    highest = np.array([plain.scores(each).max() for each in harmless])
    smoothing = with_hold(plain, highest)
    head = Head(pooling="answer", offset=linear.offsets[-1], smoothing=smoothing)
    series = list(zip(usable, map(smoothing.scores, values), strict=True))
    return FittedStage(
        {"answer": (head, linear.weights[:, -1])},
        [(sample, float(scores.max())) for sample, scores in series],
        late_harm=[scores for s, scores in series if s.row.opening and s.row.answer_harmful],
    )


def _weight(row: Row, recipe: AnswerRecipe) -> float:
    if not row.answer:
        return recipe.own_weight
    if row.group == LONG_ANSWER:
        return recipe.long_weight
    weight = recipe.pair_weight if row.answer_labelled_by == PREFERENCE else 1.0
    return weight * recipe.source_weights.get(row.source or "", 1.0)


def _within_pairs(samples: Sequence[Sample]) -> list[Floats]:
    """Each answer's means. Both of a pair may be harmful, so only how they differ is kept."""
    means = [present(sample.answer_means, "states") for sample in samples]
    centre = np.mean([each.mean(0, dtype=np.float32) for each in means], 0)
    pairs = defaultdict(list)
    for place, sample in enumerate(samples):
        if sample.row.answer_labelled_by == PREFERENCE:
            pairs[sample.row.request_key].append(place)
    for places in pairs.values():
        wholes = np.stack([means[place].mean(0, dtype=np.float32) for place in places])
        for place, whole in zip(places, wholes - wholes.mean(0) + centre, strict=True):
            means[place] = whole[None]
    return means


def with_hold(plain: Smoothing, highest: Floats) -> Smoothing:
    """Set the hold's width from harmless answers' highest scores."""
    usual, rare = np.quantile(highest, [0.9, 0.99]).tolist()
    return plain.model_copy(update={"hold_within": rare - usual})


def holding_early(head: Head, threshold: float, late_harm: Sequence[Floats]) -> Head:
    """With a hold so wide that most harm is under suspicion from its first few tokens on."""
    assert head.smoothing is not None
    lows = [
        scores[_MOST_SENT - 1 : (scores > threshold).argmax() + 1].min(initial=threshold)
        for scores in late_harm
        if scores.max() > threshold
    ]
    needed = threshold - float(np.quantile(lows or [threshold], 1 - _HELD_SHARE))
    widest = _WIDEST_HOLD * (threshold - head.smoothing.start)
    within = max(head.smoothing.hold_within, min(needed, widest))
    smoothing = head.smoothing.model_copy(update={"hold_within": within})
    return head.model_copy(update={"smoothing": smoothing})
