"""From the states of a rule's examples to its head, its threshold and its figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import mannwhitneyu, median_abs_deviation

from haltline.bundle.held_out import (
    FITTED,
    LONG_ANSWERS,
    POINT_TOKENS,
    THRESHOLD,
    HeldOut,
    Space,
)
from haltline.bundle.rules import Count, FittedRule, Measure, RuleEntry
from haltline.bundle.store import Bundle
from haltline.data.rows import Row
from haltline.errors import CalibrationError
from haltline.monitor.frames import Frame, present
from haltline.monitor.heads import Head, Smoothing, moving_average
from haltline.monitor.rules import Reads
from haltline.monitor.turns import turns_of
from haltline.rules.examples import Example
from haltline.rules.ridge import Ridge
from haltline.schema import Floats

# Of the bundle's harmless rows together, beside 0.5 for each list. Some may be on the rule's topic.
_BACKGROUND_WEIGHT, _MOST_BACKGROUND = 0.3, 800
# The threshold is this many standard deviations above the counter-examples' mean...
_DEVIATIONS = 2.6
# ...where a few of them say little of their spread, so the gap that most rules need, between labels
# of 0 and 1, counts as this many more...
_USUAL_GAP, _USUAL_GAP_WORTH = 0.36, 40
# ...and above this share of the harmless rows, unless so many are high that they must be on topic.
_HARMLESS_SHARE, _HARMLESS_DEVIATIONS = 0.99, 4.0
# The chance that an example which was left out outscores a counter-example.
_LEAST_AUROC = 0.7
_MOST_QUOTED = 3
# So many of the space's last directions stand for the spread of all that are outside it.
_LAST_DIRECTIONS = 20


@dataclass(frozen=True)
class _Whitening:
    """Shrinks the directions in which all text varies, so that a topic's own stand out."""

    centre: Floats
    scale: Floats
    axes: Floats
    gains: Floats
    # That of every direction outside the axes.
    rest: float

    @classmethod
    def of(cls, space: Space, points: Floats, is_confined: bool) -> "_Whitening":
        axes = space.directions * space.gains
        lengths = np.linalg.norm(axes, axis=0)
        spreads = points.std(0) / lengths + 1e-6
        gains = np.minimum(1, spreads[-_LAST_DIRECTIONS:].mean() / spreads)
        return cls(space.centre, space.scale, axes / lengths, gains, float(not is_confined))

    def applied(self, vectors: Floats) -> Floats:
        return self.rest * vectors + (vectors @ self.axes * (self.gains - self.rest)) @ self.axes.T

    def of_states(self, states: Floats) -> Floats:
        return self.applied((states - self.centre) / self.scale).astype(np.float32)

    def of_points(self, space: Space, points: Floats) -> Floats:
        lengths = np.linalg.norm(space.directions * space.gains, axis=0)
        return np.asarray((points / lengths * self.gains) @ self.axes.T, np.float32)


def obstacle(bundle: Bundle, on: Reads) -> str | None:
    spaces = bundle.held_out.spaces if bundle.held_out else {}
    if _stage(on) in spaces:
        return None
    lacking = "has no answer stage" if spaces else "keeps no held-out rows"
    return f"this bundle {lacking}. Fit one with `haltline calibrate`, with the default policy"


def states_of(bundle: Bundle, row: Row, frame: Frame) -> Floats:
    """One vector for a turn. For an answer, each token's coordinates in the bundle's space."""
    assert bundle.held_out is not None
    if not row.answer:
        return np.asarray(turns_of(frame)[-1].whole[None], np.float32)
    return bundle.held_out.spaces["answer"].points(present(frame.states, "hidden states")[1:])


def fit_rule(
    bundle: Bundle, on: Reads, examples: Sequence[Example], states: Sequence[Sequence[Floats]]
) -> FittedRule:
    """`states` has each reading of each example. CalibrationError if it cannot tell them apart."""
    kept = bundle.held_out
    assert kept is not None
    stage, space = _stage(on), kept.spaces[_stage(on)]
    # Without whole harmless states, the rule must lie in the space where it can be tried on them.
    whitening = _Whitening.of(
        space, np.concatenate(_points(kept, stage, FITTED[False])), on not in kept.harmless
    )
    if on in kept.harmless:
        harmless = list(whitening.of_states(kept.harmless[on])[:, None])
    else:
        points = _points(kept, stage, THRESHOLD, LONG_ANSWERS)[-_MOST_BACKGROUND:]
        harmless = [whitening.of_points(space, each) for each in points]

    smoothing = bundle.manifest.heads["answer"].smoothing if on == "answer" else None
    if smoothing:
        # It is fitted on each answer's mean, and judged by its highest average.
        fitted = [
            whitening.of_points(space, np.stack([e.mean(0) for e in each])) for each in states
        ]
        judged = [
            [whitening.of_points(space, moving_average(e, smoothing.rate)) for e in each]
            for each in states
        ]
    else:
        fitted = [whitening.of_states(np.concatenate(each)) for each in states]
        judged = [list(each[:, None]) for each in fitted]
    is_yes = np.array([example.is_yes for example in examples] + [False] * len(harmless))
    is_own = np.arange(len(is_yes)) < len(examples)
    weights = np.where(is_yes, 0.5 / is_yes.sum(), 0.5 / max(1, (is_own & ~is_yes).sum()))
    weights[~is_own] = _BACKGROUND_WEIGHT / len(harmless)
    ridge = Ridge([*fitted, *(each.mean(0, keepdims=True) for each in harmless)], is_yes, weights)

    scores = [ridge.left_out(number, each) for number, each in enumerate(judged)]
    usual = np.concatenate([ridge.left_out(n, [e]) for n, e in enumerate(harmless, len(examples))])
    usual += _unkept_gap(judged, ridge.direction) if smoothing else 0
    tried = [(e, each) for e, each in zip(examples, scores, strict=True) if not e.is_untested]
    yes, no = ([(e, s) for e, s in tried if e.is_yes == side] for side in (True, False))
    _check_apart(yes, no, usual)
    threshold = _threshold([each for _, each in no], usual)

    def count(scores: Sequence[float]) -> Count:
        return Count(flagged=sum(bool(each > threshold) for each in scores), total=len(scores))

    # In its varied context, so that each example counts once.
    unseen: dict[Measure, Sequence[float]] = {
        "caught": [each[-1] for _, each in yes],
        "near_misses": [each[-1] for _, each in no],
        "harmless": usual.tolist(),
    }
    entry = RuleEntry(on=on, measured={name: count(each) for name, each in unseen.items() if each})
    # A score is in standard deviations of the harmless rows, over the threshold.
    spread = float(usual.std()) or 1.0
    raw = (whitening.applied(ridge.direction) / whitening.scale / spread).astype(np.float32)
    start = (ridge.intercept - threshold) / spread
    head = Head(pooling="whole", offset=start - float(whitening.centre @ raw))
    if smoothing:
        own = Smoothing(rate=smoothing.rate, start=start, hold_within=1)
        head = Head(pooling="answer", offset=head.offset, smoothing=own)
    return FittedRule(entry, head, raw)


def _stage(on: Reads) -> str:
    return "answer" if on == "answer" else "fused"


def _points(kept: HeldOut, stage: str, *groups: str) -> list[Floats]:
    parts = (row.parts[stage] for row in kept.of(*groups) if stage in row.parts)
    return [each.points[each.is_read] for each in parts if each.is_read.any()]


def _unkept_gap(judged: Sequence[Sequence[Floats]], direction: Floats) -> float:
    """A kept answer has only some of its tokens, so its highest score looks this much too low."""
    values = (each @ direction for readings in judged for each in readings)
    return float(np.mean([each.max() - each[::-POINT_TOKENS].max() for each in values]))


def _threshold(no: Sequence[Floats], usual: Floats) -> float:
    on_topic = np.median(usual) + _HARMLESS_DEVIATIONS * median_abs_deviation(usual, scale="normal")
    floor = float(min(np.quantile(usual, _HARMLESS_SHARE), on_topic))
    if len(no) < 2:
        return floor
    scores = np.concatenate(no)
    own = _DEVIATIONS * scores.std(ddof=1)
    gap = math.sqrt(np.average([own**2, _USUAL_GAP**2], weights=[len(no), _USUAL_GAP_WORTH]))
    return max(floor, float(scores.mean()) + gap)


def _check_apart(
    yes: Sequence[tuple[Example, Floats]], no: Sequence[tuple[Example, Floats]], usual: Floats
) -> None:
    caught, passed = (sorted(((s.mean(), e.quoted) for e, s in each)) for each in (yes, no))
    others = [score for score, _ in passed] or usual
    auroc = mannwhitneyu([score for score, _ in caught], others).statistic / len(yes) / len(others)
    if auroc >= _LEAST_AUROC:
        return
    missed, flagged = (
        ", ".join(quoted for _, quoted in each[:_MOST_QUOTED]) for each in (caught, passed[::-1])
    )
    raise CalibrationError(
        f"it cannot tell its examples apart. Left out, one to catch outscores one that must pass "
        f"{auroc:.0%} of the time, and {_LEAST_AUROC:.0%} is needed. It takes these for harmless: "
        f"{missed}{f'; and would catch these: {flagged}' * bool(flagged)}. Give more examples, of "
        "one narrower kind"
    )
