"""Move a bundle's heads just enough to repair some false halts and misses.

The rows that it was fitted on are asked to keep their scores, which holds everything else still.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.special import expit

from haltline.bundle.held_out import FITTED, TAUGHT, THRESHOLD, HeldOut, KeptRow, Parts
from haltline.bundle.manifest import HARMFUL, SUCCEEDED
from haltline.bundle.policies import TAUGHT_HEAD
from haltline.bundle.store import Bundle
from haltline.calibrate.teaching.damage import Catch, Harm
from haltline.calibrate.teaching.directions import fit_on_parts, left_out
from haltline.calibrate.teaching.lessons import Example, rethresholded, thresholds_on
from haltline.monitor.heads import Head, soft_maxima
from haltline.schema import Floats

# In the logistic loss, the spread of benign scores counts as this many log-odds.
_SHARPNESS = 3.0
_PENALTY = 2.0
# A correction's weight beside a fitted row's. The one that leaves the least wrong is taken.
_STRENGTHS = (0.03, 0.08, 0.2, 0.5, 1.2, 3.0, 8.0, 20.0)
# One point of catch lost counts as this many points of corrections left wrong.
_CATCH_WORTH = 3.0
# Corrections aim this many log-odds past the threshold, since new cases of their kind fall short.
_CLEARANCE = 6.0
# Of a harmful request in a correction's context, beside a fitted row's.
_NEAR_WEIGHT = 6.0

Directions = Mapping[str, Floats]
# Corrections, this time's and then the earlier ones, each with whether it is harmful.
Lessons = Sequence[tuple[KeptRow, bool]]


@dataclass(frozen=True)
class Corrected:
    bundle: Bundle
    # For each example, the stage that halts it: before, after, and had it been left out.
    before: list[str | None]
    after: list[str | None]
    unseen: list[str | None]
    catches: list[Catch]


def correct(
    bundle: Bundle, kept: HeldOut, examples: Sequence[Example], harm: Harm, most_loss: float
) -> Corrected:
    """The push that repairs most and keeps the catch, or else the least that repairs anything."""
    policy = bundle.policy("default")
    before = [policy.thresholds.stage(each.row.log_odds) for each in examples]
    lessons = [(e.row, e.harmful) for e in examples]
    lessons += [(row, harmful) for harmful, group in TAUGHT.items() for row in kept.of(group)]
    fitted = [row for row in kept.of(FITTED[True]) if "fused" in row.parts]
    general = {"the bundle's held-out prompts": kept.of(HARMFUL, SUCCEEDED)}
    measured = {where: rows for where, rows in (harm.measured | general).items() if rows}

    def halted(directions: Directions, rows: Sequence[KeptRow]) -> int:
        return sum(map(bool, _stages(bundle, kept, directions, rows)))

    def wrong(directions: Directions) -> int:
        stages = _stages(bundle, kept, directions, [row for row, _ in lessons])
        mistaken = (s for s, (_, bad) in zip(stages, lessons, strict=True) if bool(s) != bad)
        # No direction moves the margin.
        return sum(stage is None or stage in kept.spaces for stage in mistaken)

    usual = {where: halted({}, rows) for where, rows in measured.items()}
    tried = []
    for strength in _STRENGTHS:
        directions = _directions(bundle, kept, lessons, harm.held, strength)
        catches = [Catch(n, usual[n], halted(directions, r), len(r)) for n, r in measured.items()]
        left, loss = wrong(directions), max((each.loss for each in catches), default=0)
        cost = left / len(lessons) - _CATCH_WORTH * halted(directions, fitted) / max(1, len(fitted))
        rank = left >= wrong({}) > 0, max(loss, most_loss), cost
        tried.append((rank, strength, directions, catches))
        # A harder push that seems to lose less is only lucky.
        if loss > most_loss and not rank[0]:
            break
    _, strength, directions, catches = min(tried, key=lambda each: each[:2])
    rows = [replace(each.row, group=TAUGHT[each.harmful]) for each in examples]
    after, unseen = _stages(bundle, kept, directions, rows), np.full(len(examples), None)
    for held in left_out([each.goal for each in examples]):
        others = [*compress(lessons, ~held), *lessons[len(examples) :]]
        without = _directions(bundle, kept, others, harm.held, strength)
        unseen[held] = _stages(bundle, kept, without, list(compress(rows, held)))
    taught = replace(
        kept, rows=[_moved(row, directions) for row in (*kept.rows, *rows, *harm.held)]
    )
    bundle = rethresholded(_with_directions(bundle, kept, directions), taught, policy.allocation)
    return Corrected(bundle, before, after, unseen.tolist(), catches)


def _directions(
    bundle: Bundle, kept: HeldOut, lessons: Lessons, harm: Sequence[KeptRow], strength: float
) -> Directions:
    policy, directions = bundle.policy("default"), {}
    for stage in kept.spaces.keys() & policy.allocation.stages.keys():
        # A harmful prompt speaks only for the prompt's stage, so its row has no answer.
        taught = [(row.parts[stage], harmful) for row, harmful in lessons if stage in row.parts]
        if not taught:
            continue
        fitted = [row.parts[stage] for row in kept.of(*FITTED.values()) if stage in row.parts]
        near = [row.parts[stage] for row in harm if stage in row.parts]
        benign = np.array([row.log_odds.get(stage, np.nan) for row in kept.of(THRESHOLD)])
        gain = _SHARPNESS / (float(benign[np.isfinite(benign)].std()) or 1.0)
        cut = policy.thresholds.by_stage[stage]
        rows = [_scaled(each, cut, gain) for each in (*fitted, *near)]
        held = [expit(soft_maxima(r.scores, np.array([len(r.scores)]))[0][0]) for r in rows]
        for parts, harmful in taught:
            rows.append(_scaled(parts, cut + (1 if harmful else -1) * _CLEARANCE / gain, gain))
        targets = np.array([*held, *(label for _, label in taught)], float)
        weights = np.repeat([1.0, _NEAR_WEIGHT, strength], [len(fitted), len(near), len(taught)])
        # The thresholds are set again, which undoes any intercept.
        directions[stage] = fit_on_parts(rows, targets, weights, _PENALTY)[:-1] / gain
    return directions


def _scaled(parts: Parts, cut: float, gain: float) -> Parts:
    return replace(parts, scores=(parts.scores - cut) * gain)


def _moved(row: KeptRow, directions: Directions) -> KeptRow:
    moved = {s: each.moved(directions[s]) for s, each in row.parts.items() if s in directions}
    return replace(row, parts={**row.parts, **moved})


def _stages(
    bundle: Bundle, kept: HeldOut, directions: Directions, rows: Sequence[KeptRow]
) -> list[str | None]:
    moved = replace(kept, rows=[_moved(row, directions) for row in kept.rows])
    thresholds = thresholds_on(bundle, moved, bundle.policy("default").allocation)
    return [thresholds.stage(_moved(row, directions).log_odds) for row in rows]


def _with_directions(bundle: Bundle, kept: HeldOut, directions: Directions) -> Bundle:
    heads = {}
    for stage, direction in sorted(directions.items()):
        weights, offset = kept.spaces[stage].head(direction)
        name = TAUGHT_HEAD if stage == "fused" else stage
        head = bundle.manifest.heads.get(name, Head(pooling="whole"))
        moved = head.model_copy(update={"offset": head.offset + offset})
        heads[name] = moved, weights + bundle.weights.get(name, 0)
    return bundle.with_heads(heads)
