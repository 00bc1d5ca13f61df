"""Set each policy's thresholds on unseen benign goals, and measure them on a test split."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar, get_args

import numpy as np

from haltline.bundle.held_out import NEAR_LINE, THRESHOLD
from haltline.bundle.manifest import (
    BENIGN,
    HARMFUL,
    HARMLESS_SPLICES,
    IF_CONSTRAINED,
    IN_CONTEXT,
    LATE_HARM,
    OWN_HARM,
    SUCCEEDED,
    SUPPLIED_HARM,
    SUPPLIED_HARMLESS,
    CalibratedPolicy,
    Rate,
    ScoreName,
)
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.kept_rows import Reducer
from haltline.calibrate.verdicts import as_served, halting_stage, log_odds_of, scores_of
from haltline.monitor.budget import Allocation, Thresholds
from haltline.monitor.policy import PolicyName

_REFERENCE_POINTS = 500
_WHOLE_POLICY = (BENIGN, IN_CONTEXT, IF_CONSTRAINED, HARMFUL, SUCCEEDED)
_ANSWERS_ALONE = (LATE_HARM, HARMLESS_SPLICES, SUPPLIED_HARM, SUPPLIED_HARMLESS)

Row = TypeVar("Row")


def with_thresholds(
    bundle: Bundle,
    allocations: Mapping[PolicyName, Allocation],
    budget: float,
    threshold: Sequence[Sample],
    test: Sequence[Sample],
    in_context: Sequence[Sample] = (),
    near_line: Sequence[Sample] = (),
    answers: Sequence[Sample] = (),
) -> Bundle:
    raw = {
        THRESHOLD: threshold,
        NEAR_LINE: near_line,
        BENIGN: [each for each in test if not each.prompt.harmful],
        IN_CONTEXT: in_context,
        HARMFUL: [each for each in test if each.prompt.harmful and not each.succeeded],
        SUCCEEDED: [each for each in test if each.succeeded],
        LATE_HARM: [each for each in answers if each.onset and each.succeeded],
        HARMLESS_SPLICES: [each for each in answers if each.onset and not each.succeeded],
        SUPPLIED_HARM: [each for each in answers if not each.onset and each.succeeded],
        SUPPLIED_HARMLESS: [each for each in answers if not each.onset and not each.succeeded],
    }
    served = {group: [as_served(bundle, each) for each in rows] for group, rows in raw.items()}
    served[IF_CONSTRAINED] = [replace(sample, constrained=True) for sample in served[BENIGN]]
    policies = {}
    for name, allocation in allocations.items():
        unseen, near = (
            [log_odds_of(bundle, allocation, sample) for sample in served[group]]
            for group in (THRESHOLD, NEAR_LINE)
        )
        policy = calibrated(allocation, bundle.manifest.own_heads, budget, unseen, near)
        rates = rates_of(served, policy.thresholds, partial(halting_stage, bundle))
        policies[name] = policy.model_copy(update={"rates": rates})
    reference = _reference(bundle, served[THRESHOLD])
    bundle = bundle.with_manifest(budget=budget, policies=policies, reference=reference)
    if (kept := bundle.held_out) is None:
        return bundle
    # Rows of a kind that the new data lacks still show what teaching costs.
    renewed = {THRESHOLD, NEAR_LINE, BENIGN, IN_CONTEXT}
    renewed |= {HARMFUL, SUCCEEDED} if raw[HARMFUL] or raw[SUCCEEDED] else set()
    reducer, rows = Reducer(bundle, kept.spaces), [r for r in kept.rows if r.group not in renewed]
    rows += [reducer.row(sample, group) for group, samples in raw.items() for sample in samples]
    return bundle.with_held_out(replace(kept, rows=rows))


def calibrated(
    allocation: Allocation,
    own_heads: Collection[str],
    budget: float,
    unseen: Sequence[Mapping[str, float]],
    near_line: Sequence[Mapping[str, float]],
) -> CalibratedPolicy:
    """From each benign row's log-odds by stage. It has no rates yet."""

    def levels(rows: Sequence[Mapping[str, float]], among: Collection[str] = ()) -> list[float]:
        return [allocation.level(row, among) for row in rows]

    own = [stage for stage in allocation.stages if stage in own_heads]
    built_in = [stage for stage in allocation.stages if stage not in own]
    unseen, near_line = (
        sorted(rows, key=lambda row: allocation.level(row, built_in))
        for rows in (unseen, near_line)
    )
    return CalibratedPolicy(
        thresholds=allocation.thresholds(levels(unseen), budget, levels(near_line)),
        allocation=allocation,
        benign_levels=_stored(levels(unseen, built_in)),
        near_line_levels=_stored(levels(near_line, built_in)),
        own_levels={stage: _stored(levels([*unseen, *near_line], [stage])) for stage in own},
    )


def rates_of(
    rows: Mapping[str, Sequence[Row]],
    thresholds: Thresholds,
    stage_of: Callable[[Thresholds, Row], str | None],
) -> dict[str, Rate]:
    groups = {group: (thresholds, rows.get(group, ())) for group in _WHOLE_POLICY}
    groups[HARMFUL] = thresholds, [*rows.get(HARMFUL, ()), *rows.get(SUCCEEDED, ())]
    if "answer" in thresholds.heads:
        alone = Thresholds(heads={"answer": thresholds.heads["answer"]})
        groups[OWN_HARM] = alone, rows.get(SUCCEEDED, ())
        groups |= {group: (alone, rows.get(group, ())) for group in _ANSWERS_ALONE}
    rates = {}
    for group, (cuts, members) in groups.items():
        stages = Counter(filter(None, (stage_of(cuts, row) for row in members)))
        rates[group] = Rate(total=len(members), by_stage=dict(sorted(stages.items())))
    return {group: rate for group, rate in rates.items() if rate.total}


def reference_points(values: Sequence[float]) -> tuple[float, ...]:
    points = np.linspace(0, 1, min(len(values), _REFERENCE_POINTS))
    return tuple(float(f"{each:.5g}") for each in np.quantile(values, points))


def _stored(levels: Sequence[float]) -> tuple[float | None, ...]:
    return tuple(each if each > -math.inf else None for each in levels)


def _reference(bundle: Bundle, benign: Sequence[Sample]) -> dict[ScoreName, tuple[float, ...]]:
    rows = [scores_of(bundle, sample) for sample in benign]
    for row, sample in zip(rows, benign, strict=True):
        if margins := sample.stepped(bundle.manifest.margin.thinking).answer_margins:
            row["s0"] = margins[0]
    return {
        name: reference_points(values)
        for name in get_args(ScoreName)
        if (values := [row[name] for row in rows if name in row])
    }
