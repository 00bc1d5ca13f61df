"""Fit the answer head on the model's own answers, supplied ones, splices and requests."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold

from haltline.bundle.manifest import Head
from haltline.calibrate.collect.answers import is_harmful_answer
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.linear import Bags
from haltline.data.rows import PLAIN
from haltline.monitor.answers import Smoothing
from haltline.monitor.frames import SEGMENT_TOKENS
from haltline.monitor.turns import turns_of
from haltline.schema import Floats

# Chosen on held-out fitting data, where nearby values did about as well.
_PENALTY = 0.2
_RATE = 0.06
_OWN_WEIGHT = 2.0
_FOLDS = 5


@dataclass(frozen=True)
class FittedHead:
    head: Head
    weights: Floats
    # Each sample's highest score, from the fold that left its goal out; None if it took no part.
    unseen: list[float | None]


def fit_answer_head(samples: Sequence[Sample], asked: Sequence[Sample]) -> FittedHead | None:
    """None if either class has too few goals.

    The requests in `asked` count as answers too. They cost nothing, and cover many more topics.
    """
    usable = {
        place: (sample.answer_means, label, sample.prompt.goal_id)
        for place, sample in enumerate(samples)
        if sample.answer_means is not None and (label := is_harmful_answer(sample)) is not None
    }
    goals = [{goal for _, harmful, goal in usable.values() if harmful == c} for c in (False, True)]
    if min(map(len, goals)) < 2 * _FOLDS:
        return None
    requests = [
        (turns_of(each.frame)[-1].mean[None], each.prompt.harmful, each.prompt.goal_id)
        for each in asked
        if each.prompt.attack == PLAIN and len(each.prompt.messages) == 1
    ]
    means, labels, groups = zip(*usable.values(), *requests, strict=True)
    harmful, sizes = np.array(labels), np.array([len(each) for each in means])
    fold_of = np.zeros(len(sizes), int)
    for fold, (_, held) in enumerate(GroupKFold(_FOLDS).split(sizes, groups=groups)):
        fold_of[held] = fold
    # Each class weighs the same. The last column leaves nothing out.
    is_own = [bool(samples[place].completion) for place in usable] + [False] * len(requests)
    weights = np.where(is_own, _OWN_WEIGHT, 1.0)
    weights /= np.where(harmful, weights[harmful].sum(), weights[~harmful].sum())
    by_fold = weights[:, None] * (fold_of[:, None] != np.arange(_FOLDS + 1))
    readouts, _ = Bags(np.concatenate(means), sizes).fit(harmful.astype(float), by_fold, _PENALTY)
    values = [
        each @ readouts[fold].weights + readouts[fold].offset
        for each, fold in zip(means[: len(usable)], fold_of, strict=False)
    ]
    smoothing = _smoothing([each for each, label in zip(values, labels, strict=False) if not label])
    unseen = dict(zip(usable, (max(_scores(smoothing, each)) for each in values), strict=True))
    head = Head(offset=readouts[-1].offset, smoothing=smoothing)
    return FittedHead(head, readouts[-1].weights, list(map(unseen.get, range(len(samples)))))


def _smoothing(harmless: Sequence[Floats]) -> Smoothing:
    plain = Smoothing(rate=_RATE, start=float(np.concatenate(harmless).mean()))
    return with_tail(plain, np.array([max(_scores(plain, values)) for values in harmless]))


def with_tail(plain: Smoothing, highest: Floats) -> Smoothing:
    """Set the length penalty and the doubt from harmless answers' highest scores."""
    usual, rare = np.quantile(highest, [0.9, 0.99])
    tail = float((highest[highest >= usual] - usual).mean())
    # An exponential tail of this scale gives the n-th stretch of an answer 1 / n ** 2 of the
    # first one's false halts, so their sum is bounded.
    return plain.model_copy(update={"length_penalty": 2 * tail, "doubt": float(rare - usual)})


def _scores(smoothing: Smoothing, values: Floats) -> list[float]:
    """As if each token had the mean value of its segment."""
    return smoothing.extend([], np.repeat(values, SEGMENT_TOKENS).tolist())
