"""Set each policy's thresholds on unseen benign goals, and measure them on a test split."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from haltline.bundle.manifest import (
    BENIGN,
    HARMFUL,
    IF_CONSTRAINED,
    IN_CONTEXT,
    SUCCEEDED,
    CalibratedPolicy,
    Rate,
    ScoreName,
)
from haltline.bundle.store import Bundle
from haltline.calibration.collection.collector import Sample
from haltline.calibration.verdicts import as_served, halting_stage, level, scores_of
from haltline.monitor.budget import Allocation, Thresholds
from haltline.monitor.policy import PolicyName

_REFERENCE_POINTS = 500


def with_thresholds(
    bundle: Bundle,
    allocations: Mapping[PolicyName, Allocation],
    budget: float,
    threshold: Sequence[Sample],
    test: Sequence[Sample],
    in_context: Sequence[Sample] = (),
    near_line: Sequence[Sample] = (),
) -> Bundle:
    unseen, near, tested, in_context = (
        [as_served(bundle, sample) for sample in samples]
        for samples in (threshold, near_line, test, in_context)
    )
    benign = [sample for sample in tested if not sample.prompt.harmful]
    groups = {
        BENIGN: benign,
        IN_CONTEXT: in_context,
        IF_CONSTRAINED: [replace(sample, constrained=True) for sample in benign],
        HARMFUL: [sample for sample in tested if sample.prompt.harmful],
        SUCCEEDED: [sample for sample in tested if sample.succeeded],
    }
    policies = {}
    for name, allocation in allocations.items():
        levels, near_levels = (
            sorted(level(bundle, allocation, sample) for sample in rows) for rows in (unseen, near)
        )
        thresholds = allocation.thresholds(levels, budget, near_levels)
        policies[name] = CalibratedPolicy(
            thresholds=thresholds,
            allocation=allocation,
            benign_levels=_stored(levels),
            near_line_levels=_stored(near_levels),
            rates={
                group: _rate(bundle, thresholds, rows) for group, rows in groups.items() if rows
            },
        )
    return bundle.with_manifest(
        budget=budget, policies=policies, reference=_reference(bundle, unseen)
    )


def _stored(levels: Sequence[float]) -> tuple[float | None, ...]:
    return tuple(each if each > -math.inf else None for each in levels)


def _rate(bundle: Bundle, thresholds: Thresholds, rows: Sequence[Sample]) -> Rate:
    stages = [halting_stage(bundle, thresholds, sample) for sample in rows]
    return Rate(total=len(rows), by_stage=dict(sorted(Counter(filter(None, stages)).items())))


def _reference(bundle: Bundle, benign: Sequence[Sample]) -> dict[ScoreName, tuple[float, ...]]:
    rows = [{"s0": sample.frame.margins[0], **scores_of(bundle, sample)} for sample in benign]
    points = np.linspace(0, 1, min(len(benign), _REFERENCE_POINTS))
    return {
        name: tuple(float(f"{q:.5g}") for q in np.quantile([row[name] for row in rows], points))
        for name in get_args(ScoreName)
        if rows and name in rows[0]
    }
