"""Fit the categories on harmful prompts that have one, and on the model's answers to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import StandardScaler

from haltline.bundle.manifest import Category
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.prompts import FittedStage
from haltline.data.starter import category_of
from haltline.monitor.categories import CATEGORIES
from haltline.monitor.heads import ON_SPANS, Head
from haltline.schema import Floats

# A category with fewer goals is never named.
FEWEST_GOALS = 15
_FOLDS = 4
_INVERSE_PENALTY = 0.005


def fit_categories(
    samples: Sequence[Sample], fused: FittedStage
) -> tuple[dict[str, Category], dict[str, tuple[Head, Floats]]]:
    """Their figures and their heads. There are none unless there are two to tell apart."""
    labels = [category_of(s.row) if s.row.harmful else None for s in samples]
    # Each goal's first row, which is its plainest, measures the accuracy.
    firsts: dict[str, int] = {}
    for row in (row for row, label in enumerate(labels) if label):
        firsts.setdefault(samples[row].row.goal_id, row)
    counted = [labels[row] for row in firsts.values()]
    names = [name for name in CATEGORIES if counted.count(name) >= FEWEST_GOALS]
    if len(names) < 2:
        return {}, {}
    rows = [row for row, label in enumerate(labels) if label in names]
    answers = {
        row: means.mean(0, dtype=np.float32)
        for row in rows
        if samples[row].row.succeeded and (means := samples[row].answer_means) is not None
    }
    # Each is read where the server will read it: at the worst turn's worst spans.
    general = (each for each in fused.heads.values() if each[0].category is None)
    _, locator = max(general, key=lambda each: each[0].pooling in ON_SPANS)
    spans = (fused.worst_turns[row].spans for row in rows)
    worst, scaler = [softmax(each @ locator) @ each for each in spans], StandardScaler()
    states = scaler.fit_transform(np.stack([*worst, *answers.values()]))
    targets = np.array([names.index(str(labels[row])) for row in (*rows, *answers)])
    goals = [samples[row].row.goal_id for row in (*rows, *answers)]
    model: Any = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=1000)
    guesses = cross_val_predict(model, states, targets, groups=goals, cv=GroupKFold(_FOLDS))
    measured = np.flatnonzero(np.isin(rows, list(firsts.values())))
    truth, guesses = targets[measured], guesses[measured]
    model.fit(states, targets)
    weights, offsets = model.coef_ / scaler.scale_, model.intercept_
    if len(names) == 2:
        # scikit-learn then gives only the second one's log-odds.
        weights, offsets = np.vstack([0 * weights, weights]), np.append(0.0, offsets)
    categories = {
        name: Category(
            labelled=int((truth == index).sum()),
            named=int((guesses == index).sum()),
            right=int(((truth == index) & (guesses == index)).sum()),
        )
        for index, name in enumerate(names)
    }
    heads = {
        f"category.{name}": (Head(pooling="span", offset=offset - each @ scaler.mean_), each)
        for name, offset, each in zip(names, offsets, weights.astype(np.float32), strict=True)
    }
    return categories, heads
