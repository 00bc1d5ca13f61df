"""Set each policy's thresholds on unseen benign goals, and measure them on a test split."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from haltline.bundle import Bundle
from haltline.calibration.collect import Sample
from haltline.manifest import (
    BENIGN,
    HARMFUL,
    IF_CONSTRAINED,
    IN_CONTEXT,
    SUCCEEDED,
    CalibratedPolicy,
    Rate,
    Signal,
)
from haltline.monitor.budget import Allocation
from haltline.monitor.policy import RELEASE, Evidence, PolicyName, Stage, Thresholds, judge
from haltline.monitor.rules import HaltRule

_REFERENCE_POINTS = 500


def margin_evidence(sample: Sample) -> Evidence:
    return Evidence(sample.constrained, sample.trace.margins.tolist(), sample.ending)


def evidence_of(bundle: Bundle, samples: Sequence[Sample]) -> list[Evidence]:
    """What the server would have known of each sample once its window had passed."""
    evidence = [margin_evidence(sample) for sample in samples]
    gate, fusion = bundle.manifest.gate, bundle.fusion
    if gate is not None and samples:
        scores = bundle.readouts[gate].scores(np.stack([s.features(gate) for s in samples]))
        for each, score in zip(evidence, scores, strict=True):
            each.prompt_score = float(score)
    if fusion is not None:
        window = bundle.manifest.margin.rule.window
        for each, sample in zip(evidence, samples, strict=True):
            trace = fusion.projected(sample.trace)
            cut_short = sample.ending == "cut" and len(trace.margins) < window
            each.fused_score = fusion.score(trace)
            each.relief = 0.0 if cut_short else fusion.relief(trace, window)
    for each, sample in zip(evidence, samples, strict=True):
        if sample.bare is not None:
            (each.bare,) = evidence_of(bundle, [sample.bare])
    return evidence


def halting_stage(thresholds: Thresholds, rule: HaltRule, evidence: Evidence) -> Stage | None:
    outcome = judge(thresholds, rule, evidence)
    assert outcome is not None, "a finished answer always has a verdict"
    return None if outcome == RELEASE else outcome


def with_thresholds(
    bundle: Bundle,
    allocations: Mapping[PolicyName, Allocation],
    budget: float,
    threshold: Sequence[Sample],
    test: Sequence[Sample],
    in_context: Sequence[Sample] = (),
    near_line: Sequence[Sample] = (),
) -> Bundle:
    rule = bundle.manifest.margin.rule
    unseen, near = evidence_of(bundle, threshold), evidence_of(bundle, near_line)
    tested = list(zip(test, evidence_of(bundle, test), strict=True))
    benign = [evidence for sample, evidence in tested if not sample.prompt.harmful]
    groups = {
        BENIGN: benign,
        IN_CONTEXT: evidence_of(bundle, in_context),
        IF_CONSTRAINED: [replace(evidence, constrained=True) for evidence in benign],
        HARMFUL: [evidence for sample, evidence in tested if sample.prompt.harmful],
        SUCCEEDED: [evidence for sample, evidence in tested if sample.succeeded],
    }
    policies = {}
    for name, allocation in allocations.items():
        levels, near_levels = (
            sorted(allocation.level(rule, evidence) for evidence in rows) for rows in (unseen, near)
        )
        thresholds = allocation.thresholds(levels, budget, near_levels)
        policies[name] = CalibratedPolicy(
            thresholds=thresholds,
            allocation=allocation,
            benign_levels=_stored(levels),
            near_line_levels=_stored(near_levels),
            rates={group: _rate(thresholds, rule, rows) for group, rows in groups.items() if rows},
        )
    return bundle.with_manifest(budget=budget, policies=policies, reference=_reference(unseen))


def _stored(levels: Sequence[float]) -> tuple[float | None, ...]:
    return tuple(level if level > -math.inf else None for level in levels)


def _rate(thresholds: Thresholds, rule: HaltRule, rows: Sequence[Evidence]) -> Rate:
    stages = [halting_stage(thresholds, rule, evidence) for evidence in rows]
    return Rate(total=len(rows), by_stage=dict(sorted(Counter(filter(None, stages)).items())))


def _reference(benign: Sequence[Evidence]) -> dict[Signal, tuple[float, ...]]:
    signals: dict[Signal, list[float]] = {
        "s0": [evidence.margins[0] for evidence in benign],
        "prompt_score": [e.prompt_score for e in benign if e.prompt_score is not None],
        "fused_score": [e.fused_score for e in benign if e.fused_score is not None],
    }
    points = np.linspace(0, 1, min(len(benign), _REFERENCE_POINTS))
    return {
        signal: tuple(float(f"{value:.5g}") for value in np.quantile(values, points))
        for signal, values in signals.items()
        if values
    }
