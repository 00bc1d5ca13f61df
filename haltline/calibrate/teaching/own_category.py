"""Fit a head for an operator's own category, against the harmless rows that the bundle keeps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from haltline.bundle.held_out import FITTED, HeldOut, KeptRow, Parts
from haltline.bundle.intervals import clopper_pearson, format_rate
from haltline.bundle.policies import ERROR
from haltline.bundle.store import Bundle
from haltline.calibrate.fit.allocation import scale_of
from haltline.calibrate.fit.answers import with_hold
from haltline.calibrate.teaching.directions import FOLDS, fit_on_parts, left_out
from haltline.calibrate.teaching.lessons import Example, rethresholded
from haltline.errors import CalibrationError, InputError
from haltline.monitor.budget import StageScale
from haltline.monitor.categories import CATEGORIES, UNKNOWN
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.policy import STAGES
from haltline.schema import Floats

FEWEST_GOALS = 20
_RESERVED = {*CATEGORIES, *STAGES, UNKNOWN, ERROR, "none", "tau", "release"}
_ON_ANSWERS = "_answers"
# Of the budget, for the first own head. Later ones get less.
_SHARE = 0.3
_PENALTY = 0.01
# The operator's own near misses, all together, beside the bundle's harmless rows.
_NEAR_MISS_WEIGHT = 0.5
# With a catch that may be lower than this, a head is not worth its share of the budget.
_LEAST_CATCH = 0.2


@dataclass(frozen=True)
class Added:
    bundle: Bundle
    stage: str
    # Of the examples, each scored by a head that was fitted without it: halted, and all.
    caught: tuple[int, int]
    near_misses: tuple[int, int]


def check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        raise InputError(
            f"--category is {name!r}. Give up to 32 small letters, digits and underscores, such "
            "as legal_advice."
        )
    if name in _RESERVED or name.endswith(_ON_ANSWERS):
        raise InputError(
            f"--category cannot be {name}, which Haltline uses itself. To improve a built-in "
            "category, leave the flag out."
        )


def check_count(goals: int, kind: str) -> None:
    if goals < FEWEST_GOALS:
        raise InputError(
            f"There are {goals} different {kind} in the category. At least {FEWEST_GOALS} are "
            "needed to fit a head and to say how good it is, and 50 are better."
        )


def add_category(bundle: Bundle, kept: HeldOut, name: str, examples: Sequence[Example]) -> Added:
    """The examples are all prompts or all answers. A head of the same name is replaced."""
    on_answers = examples[0].is_answer
    source, stage = ("answer", name + _ON_ANSWERS) if on_answers else ("fused", name)
    usual = [row.parts[source] for row in kept.of(FITTED[False]) if source in row.parts]
    rows = [_unscored(each) for each in (*(e.row.parts[source] for e in examples), *usual)]
    labels = np.array([each.harmful for each in examples] + [False] * len(usual))
    is_own = np.arange(len(rows)) < len(examples)
    weights = np.where(labels, 1 / labels.sum(), 1 / len(usual))
    weights[is_own & ~labels] = _NEAR_MISS_WEIGHT / max(FEWEST_GOALS, (is_own & ~labels).sum())

    def highest(direction: Floats, parts: Parts) -> float:
        return float((parts.points @ direction[:-1]).max() + direction[-1])

    unseen = np.zeros(len(rows))
    folds = zip(left_out([each.goal for each in examples]), range(FOLDS), strict=True)
    for own, fold in folds:
        held = np.append(own, np.arange(len(usual)) % FOLDS == fold)
        direction = fit_on_parts(rows, labels, weights * ~held, _PENALTY)
        unseen[held] = [highest(direction, each) for each in compress(rows, held)]
    direction = fit_on_parts(rows, labels, weights, _PENALTY)
    gap = _sampling_gap(examples, direction[:-1])

    def scored(row: KeptRow) -> KeptRow:
        if source not in row.parts or row.group in FITTED.values():
            return row
        score = highest(direction, _unscored(row.parts[source])) + gap
        return replace(row, others={**row.others, stage: score})

    tensor, offset = kept.spaces[source].head(direction[:-1])
    offset, smoothing = offset + direction[-1], None
    if on_answers and (built_in := bundle.manifest.heads["answer"].smoothing):
        plain = Smoothing(rate=built_in.rate, start=direction[-1])
        smoothing = with_hold(plain, unseen[~is_own])
        # A bundle that has a penalty keeps no long answers to set this head's threshold on.
        penalty = built_in.length_penalty * smoothing.hold_within / (built_in.hold_within or 1)
        smoothing = smoothing.model_copy(update={"length_penalty": penalty})
    head = Head(pooling="whole", offset=offset, category=name)
    if smoothing:
        head = head.model_copy(update={"pooling": "answer", "smoothing": smoothing})
    bundle = bundle.with_heads({stage: (head, tensor)})
    kept = replace(kept, rows=list(map(scored, kept.rows)))
    bundle = _with_share(bundle, kept, stage, unseen[~is_own] + gap)
    halted = unseen > bundle.policy("default").thresholds.heads[stage]
    caught, near = ((int(halted[of].sum()), int(of.sum())) for of in (labels, is_own & ~labels))
    if clopper_pearson(*caught)[0] < _LEAST_CATCH:
        raise CalibrationError(
            f"No bundle was written. Of examples that it had not seen, the head halted only "
            f"{format_rate(*caught)}. Give more examples, of one narrower kind."
        )
    return Added(bundle, stage, caught, near)


def _unscored(parts: Parts) -> Parts:
    """The parts that an own head reads."""
    points = parts.points[parts.is_read]
    return Parts(np.zeros(len(points)), points, np.ones(len(points), bool))


def _sampling_gap(examples: Sequence[Example], direction: Floats) -> float:
    """A kept answer has only some of its tokens, so its highest score looks this much too low."""
    gaps = [
        (each.answer_points @ direction).max() - (each.row.parts["answer"].points @ direction).max()
        for each in examples
        if each.answer_points is not None
    ]
    return float(np.mean(gaps)) if gaps else 0.0


def _with_share(bundle: Bundle, kept: HeldOut, stage: str, harmless: Floats) -> Bundle:
    manifest, allocation = bundle.manifest, bundle.policy("default").allocation
    others = {name: scale for name, scale in allocation.stages.items() if name != stage}
    share = _SHARE / len(manifest.own_heads)
    rest = (1 - share) / sum(scale.share for scale in others.values())
    stages = {n: each.model_copy(update={"share": each.share * rest}) for n, each in others.items()}
    # The other stages' thresholds stand at this scaled score, which is near 0 but not at it.
    cuts, first = bundle.policy("default").thresholds.by_stage, allocation.stages["fused"]
    line = (cuts["fused"] - first.origin) / first.spread
    spread = scale_of(harmless.tolist(), share, manifest.budget).spread
    origin = float(np.quantile(harmless, 1 - share * manifest.budget)) - line * spread
    stages[stage] = StageScale(share=share, origin=origin, spread=spread)
    return rethresholded(bundle, kept, allocation.model_copy(update={"stages": stages}))
