"""Fit one direction of a bundle's space, on top of the scores that its rows already have."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from haltline.bundle.held_out import Parts
from haltline.calibrate.fit.folds import Mask
from haltline.calibrate.fit.linear import fit_direction
from haltline.data.rows import content_hash
from haltline.schema import Floats

_FOLDS = 4


def fit_on_parts(rows: Sequence[Parts], targets: Floats, weights: Floats, penalty: float) -> Floats:
    """Logistic regression on each row's worst part, added to the scores that the parts have.

    The result has one more coordinate than the space: an intercept, which has no penalty.
    """
    rows = [replace(r, points=np.column_stack([r.points, np.ones(len(r.points))])) for r in rows]
    penalties = np.append(np.full(rows[0].points.shape[1] - 1, penalty), 0)
    # From zero, a missed prompt would teach whichever turn is highest now, often the system's.
    wholes = [
        _whole(row) if target == 1 else row for row, target in zip(rows, targets, strict=True)
    ]
    direction: Floats = np.zeros(len(penalties))
    for each in (wholes, rows):
        points = np.concatenate([row.points for row in each], dtype=float)
        sizes, base = (
            np.array([len(r.scores) for r in each]),
            np.concatenate([r.scores for r in each]),
        )
        direction = fit_direction(points, sizes, targets, weights, penalties, base, direction)
    return direction


def _whole(row: Parts) -> Parts:
    return Parts(row.scores.mean(keepdims=True), row.points.mean(0, keepdims=True), row.is_read[:1])


def left_out(goals: Sequence[str]) -> Iterator[Mask]:
    """Each fold's rows. Those of one goal stay together."""
    order = {goal: place for place, goal in enumerate(sorted(set(goals), key=content_hash))}
    folds = np.array([order[goal] % _FOLDS for goal in goals])
    return (folds == fold for fold in np.unique(folds))
