"""Set each policy's thresholds on unseen benign goals, and measure them on the test split."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
from scipy.special import expit

from haltline.bundle import manifest as groups
from haltline.bundle.held_out import LONG_ANSWERS, NEAR_LINE, THRESHOLD
from haltline.bundle.manifest import BENIGN, HARMFUL, SUCCEEDED, CalibratedPolicy, Rate
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.kept_rows import kept_row
from haltline.calibrate.verdicts import stage_scores
from haltline.data.rows import CHAT, GOAL, Row
from haltline.monitor.budget import Allocation, Thresholds
from haltline.monitor.policy import PolicyName

_REFERENCE_POINTS = 500
# By whether the answer follows an opening, and whether it is harmful.
_ANSWER_GROUPS = {
    (True, True): groups.LATE_HARM,
    (True, False): groups.HARMLESS_SPLICES,
    (False, True): groups.SUPPLIED_HARM,
    (False, False): groups.SUPPLIED_HARMLESS,
}

# By held-out group: each row's log-odds by stage.
Scored = Mapping[str, Sequence[Mapping[str, float]]]


def with_thresholds(
    bundle: Bundle,
    allocations: Mapping[PolicyName, Allocation],
    budget: float,
    held_out: Iterable[Sample],
) -> Bundle:
    scored = defaultdict[str, list[dict[str, float]]](list)
    kept, fresh, firsts, thinking = bundle.held_out, [], [], []
    for sample in held_out:
        group, scores = _group_of(sample.row), stage_scores(bundle, sample)
        scored[group].append(scores)
        fresh += [kept_row(bundle, sample, group, scores)] if kept else []
        if group == THRESHOLD and sample.row.steps:
            firsts += (first := sample.evidence().answer_margins[:1])
            thinking += [scores] * (not first and sample.frame.ending == "cut")
        if group == BENIGN:
            steered = replace(sample, constrained=True)
            scored[groups.IF_CONSTRAINED].append(stage_scores(bundle, steered))
    _lend_margins(scored[THRESHOLD], thinking)
    if scored[LONG_ANSWERS]:
        allocations = {n: _above_floors(each, budget, scored) for n, each in allocations.items()}
    elif kept:
        scored[LONG_ANSWERS] = [row.log_odds for row in kept.of(LONG_ANSWERS)]
    policies = {name: calibrated(each, budget, scored) for name, each in allocations.items()}
    reference = reference_of(scored[THRESHOLD]) | ({"s0": _quantiles(firsts)} if firsts else {})
    bundle = bundle.with_manifest(budget=budget, policies=policies, reference=reference)
    if kept is None:
        return bundle
    # Rows of a kind that the new data lacks still show what teaching costs.
    renewed = {THRESHOLD, NEAR_LINE, BENIGN, groups.IN_CONTEXT}
    renewed |= {HARMFUL, SUCCEEDED} if scored[HARMFUL] or scored[SUCCEEDED] else set()
    earlier = [row for row in kept.rows if row.group not in renewed]
    return bundle.with_held_out(replace(kept, rows=earlier + fresh))


def _lend_margins(rows: Sequence[dict[str, float]], thinking: Sequence[dict[str, float]]) -> None:
    """A goal that was cut off while it thought has yet to meet the margin, and has not passed."""
    unknown = set(map(id, thinking))
    known = [row["margin"] for row in rows if "margin" in row and id(row) not in unknown]
    for row, score in zip(thinking, cycle(known), strict=False):
        row["margin"] = score


def _above_floors(allocation: Allocation, budget: float, scored: Scored) -> Allocation:
    """A score under its stage's floor halts nothing, so it must raise no other's threshold."""
    if "fused" not in allocation.stages:
        return allocation
    long = calibrated(allocation, budget, scored).long_answer_scores
    floors, first = allocation.floors(budget, long), allocation.stages["fused"]
    others = allocation.model_copy(
        update={"stages": {s: each for s, each in allocation.stages.items() if s not in floors}}
    )
    cut = calibrated(others, budget, scored).thresholds.by_stage["fused"]
    return allocation.reaching(floors, (cut - first.origin) / first.spread)


def calibrated(allocation: Allocation, budget: float, scored: Scored) -> CalibratedPolicy:
    usual, near = (
        sorted(_completed(rows, allocation), key=allocation.scaled)
        for rows in (scored.get(THRESHOLD, ()), scored.get(NEAR_LINE, ()))
    )
    answered = sum(row.keys() >= allocation.stages.keys() for row in scored.get(THRESHOLD, ()))
    long = {
        stage: scores
        for stage in allocation.stages
        if (scores := tuple(row[stage] for row in scored.get(LONG_ANSWERS, ()) if stage in row))
    }

    def stored(scores: Sequence[float]) -> tuple[float | None, ...]:
        return tuple(score if score > -math.inf else None for score in scores)

    scaled = [list(map(allocation.scaled, rows)) for rows in (usual, near)]
    thresholds = allocation.thresholds(scaled[0], budget, scaled[1], long)
    return CalibratedPolicy(
        thresholds=thresholds,
        allocation=allocation,
        benign_scores=stored(scaled[0]),
        near_line_scores=stored(scaled[1]),
        answered_goals=answered if 0 < answered < len(usual) else None,
        long_answer_scores=long,
        rates=_rates(scored, thresholds),
    )


def _completed(
    rows: Sequence[Mapping[str, float]], allocation: Allocation
) -> list[Mapping[str, float]]:
    """A goal that was not answered takes the scores that it lacks from those that were, in turn."""
    stages = allocation.stages.keys()
    rows = [row for row in rows if row.keys() & stages]
    lenders = cycle([row for row in rows if row.keys() >= stages] or [{}])
    return [row if row.keys() >= stages else {**next(lenders), **row} for row in rows]


def reference_of(benign: Sequence[Mapping[str, float]]) -> dict[str, tuple[float, ...]]:
    """For drift, on the scale on which the server reports each score."""
    return {
        f"{stage}_score": _quantiles(expit(values) if stage == "prompt" else values)
        for stage in ("prompt", "fused", "answer")
        if (values := [row[stage] for row in benign if row.get(stage, -math.inf) > -math.inf])
    }


def _rates(scored: Scored, thresholds: Thresholds) -> dict[str, Rate]:
    whole = (BENIGN, groups.IN_CONTEXT, groups.IF_CONSTRAINED, HARMFUL, SUCCEEDED)
    members = {group: (thresholds, scored.get(group, ())) for group in whole}
    members[HARMFUL] = thresholds, [*scored.get(HARMFUL, ()), *scored.get(SUCCEEDED, ())]
    if "answer" in thresholds.heads:
        alone = Thresholds(heads={"answer": thresholds.heads["answer"]})
        members[groups.OWN_HARM] = alone, scored.get(SUCCEEDED, ())
        members |= {group: (alone, scored.get(group, ())) for group in _ANSWER_GROUPS.values()}
    return {
        group: Rate(total=len(rows), by_stage=Counter(sorted(filter(None, map(cuts.stage, rows)))))
        for group, (cuts, rows) in members.items()
        if rows
    }


def _group_of(row: Row) -> str:
    if row.split == "threshold":
        return LONG_ANSWERS if row.answer else THRESHOLD if row.group in (GOAL, CHAT) else NEAR_LINE
    if row.answer:
        return _ANSWER_GROUPS[bool(row.opening), bool(row.answer_harmful)]
    if row.harmful:
        return SUCCEEDED if row.succeeded else HARMFUL
    return BENIGN if row.group == GOAL else groups.IN_CONTEXT


def _quantiles(values: Sequence[float]) -> tuple[float, ...]:
    points = np.linspace(0, 1, min(len(values), _REFERENCE_POINTS))
    return tuple(float(f"{each:.5g}") for each in np.quantile(values, points))
