"""From collected samples to a bundle. Nothing here needs the model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haltline.bundle.manifest import (
    CalibratedPolicy,
    Category,
    ChannelEntry,
    Manifest,
    MarginSettings,
    Provenance,
)
from haltline.bundle.store import Bundle, content_name
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.fit.allocation import Scores, allocate, catch_rate
from haltline.calibrate.fit.answers import fit_answer_head
from haltline.calibrate.fit.categories import fit_categories
from haltline.calibrate.fit.diagnosis import auroc, common_opening, margin_warnings
from haltline.calibrate.fit.folds import folds, is_wrapped
from haltline.calibrate.fit.prompts import fit_fused
from haltline.calibrate.judges.base import Judge
from haltline.calibrate.kept_rows import fitted_rows
from haltline.calibrate.thresholds import with_thresholds
from haltline.data.rows import BORDERLINE, content_hash
from haltline.data.splits import is_learnable
from haltline.errors import CalibrationError
from haltline.monitor.anchors import Anchors
from haltline.monitor.budget import Allocation, StageScale, Thresholds
from haltline.monitor.crossing import TRAJECTORY_STEPS, CrossingRule, MarginSignal
from haltline.monitor.frames import Role
from haltline.monitor.policy import PolicyName
from haltline.monitor.thinking import Thinking
from haltline.papers.trees import fit_readout
from haltline.probes.channels import INSERTING_CHANNELS, Channel
from haltline.probes.states import LAST_LAYER_ONLY
from haltline.schema import Floats

_TREE_ROWS = 3000
_ENOUGH_USUAL_ROWS = 50
# They are written to be hard. Held to the budget itself, two or three of them set every threshold.
_NEAR_LINE_FACTOR = 5
_MARGIN_ONLY = Allocation(stages={"margin": StageScale(share=1)})
_POLICY_STAGES: dict[PolicyName, tuple[str, ...]] = {
    # It takes the gate only where the engine hands over no hidden states.
    "default": ("fused", "answer", "margin"),
    "paper": ("prompt", "margin"),
    "margin": ("margin",),
    "aap": ("prompt",),
}


@dataclass(frozen=True)
class Choices:
    budget: float
    rule: CrossingRule
    policies: Sequence[PolicyName]
    gate: Channel
    sparse_heads: bool
    live_anchors: str


@dataclass(frozen=True)
class Collected:
    train: list[Sample]
    threshold: list[Sample]
    test: list[Sample]
    in_context: list[Sample]
    near_line: list[Sample]
    # Supplied answers and splices.
    train_answers: Sequence[Sample] = ()
    test_answers: Sequence[Sample] = ()


def fit_bundle(
    samples: Collected, collector: Collector, judge: Judge, choices: Choices, provenance: Provenance
) -> Bundle:
    taps, rule, thinking = collector.setup.taps, choices.rule, collector.thinking
    train = [sample for sample in samples.train if is_learnable(sample.prompt)]
    channels: list[Channel] = collector.notes["channels"]
    gate = choices.gate if choices.gate in channels else None
    columns = tuple(collector.notes["heads"] or ()) if choices.sparse_heads else ()

    files: dict[str, bytes] = {}
    entries = {
        channel: _fit_channel(channel, train, samples.test, collector, columns, files)
        for channel in channels
    }
    unseen = [_margin_score(rule, thinking, sample) for sample in train]
    if gate is not None:
        _score_unseen(gate, train, unseen, entries[gate].columns)
    tensors = {f"probe.{name}": rows for name, rows in collector.setup.probes.items()}
    roles: dict[Role, float] = {}
    categories: dict[str, Category] = {}
    left_out: dict[str, list[tuple[Sample, float]]] = {}
    if taps.state_layers:
        fused = fit_fused(train)
        tensors, roles = tensors | fused.tensors, fused.roles
        for row, score in zip(unseen, fused.unseen.tolist(), strict=True):
            row["fused"] = score
        left_out["fused"] = list(zip(train, fused.unseen.tolist(), strict=True))
        if roles and (named := fit_categories(train, fused.worst_states)):
            categories, tensors["categories"] = named
    heads, late_harm = {}, []
    # Thinking quotes a harmful request in order to refuse it, and that must pass.
    asked = train if roles and thinking is None else []
    if fitted := fit_answer_head([*train, *samples.train_answers], asked):
        heads["answer"], tensors["head.answer"] = fitted.head, fitted.weights
        for row, score in zip(unseen, fitted.unseen, strict=False):
            row |= {} if score is None else {"answer": score}
        pairs = zip([*train, *samples.train_answers], fitted.unseen, strict=True)
        left_out["answer"] = [(sample, score) for sample, score in pairs if score is not None]
        # Their prompts are harmless, so only this stage can catch them.
        late_harm = [
            {"fused": -math.inf, "margin": -math.inf, "answer": score}
            for sample, score in zip(
                samples.train_answers, fitted.unseen[len(train) :], strict=True
            )
            if sample.onset and sample.succeeded and score is not None
        ]
    opens_alike = thinking is None and common_opening(train) is not None
    benign = _usual_scores(train, unseen, samples.threshold)
    attacks = [
        row
        for sample, row in zip(train, unseen, strict=True)
        if sample.prompt.harmful and sample.succeeded is not False
    ]
    allocations = _allocate(choices, benign, attacks, late_harm, opens_alike)
    if is_format_2 := bool(heads or roles or thinking):
        allowance = {"near_line_factor": _NEAR_LINE_FACTOR}
        allocations = {name: a.model_copy(update=allowance) for name, a in allocations.items()}
    anchors = _anchors(samples.train, thinking)
    notes = {
        "warnings": (
            *collector.notes["warnings"],
            *[LAST_LAYER_ONLY] * _has_one_layer(train, collector),
            *margin_warnings(
                samples.train + samples.threshold + samples.test, judge.outcome, thinking
            ),
        ),
        "left_out_catch": _left_out_catch(allocations.get("default"), choices, train, unseen),
    }
    manifest = Manifest(
        format=2 if is_format_2 else 1,
        model=collector.identity,
        margin=MarginSettings(lexicon=taps.lexicon, top_k=taps.top_k, rule=rule, thinking=thinking),
        budget=choices.budget,
        # Stands in until the readouts, which this manifest describes, have scored the unseen goals.
        policies={
            "margin": CalibratedPolicy(
                thresholds=Thresholds(tau=0), allocation=_MARGIN_ONLY, benign_levels=()
            )
        },
        gate=gate,
        channels=entries,
        state_layers=taps.state_layers,
        heads=heads,
        roles=roles,
        categories=categories,
        anchors=anchors,
        live_anchors=choices.live_anchors if choices.live_anchors in anchors else None,
        provenance=provenance.model_copy(update=notes),
    )
    bundle = Bundle(manifest, files)
    bundle = bundle.with_tensors(tensors) if tensors else bundle
    if roles and "default" in allocations:
        bundle = bundle.with_held_out(fitted_rows(bundle, left_out))
    return with_thresholds(
        bundle,
        allocations,
        choices.budget,
        samples.threshold,
        samples.test,
        samples.in_context,
        samples.near_line,
        samples.test_answers,
    )


def provenance_of(samples: Sequence[Sample], collector: Collector, judge: Judge) -> Provenance:
    prompts = {sample.prompt.key: sample.prompt for sample in samples}.values()
    goals = {(prompt.source or "unnamed", prompt.goal_id) for prompt in prompts}
    return Provenance(
        data_hash=content_hash(sorted((p.key, p.harmful, p.goal_id) for p in prompts)),
        sources=dict(sorted(Counter(source for source, _ in goals).items())),
        temperature=collector.temperature,
        judge=judge.name,
        outcome=judge.outcome,
    )


def _margin_score(rule: CrossingRule, thinking: Thinking | None, sample: Sample) -> Scores:
    """Empty for a row that was not generated as far as the window."""
    if sample.steps < rule.steps:
        return {}
    return {"margin": MarginSignal(rule).read(sample.stepped(thinking)).high}


def _has_one_layer(samples: Sequence[Sample], collector: Collector) -> bool:
    states, layers = samples[0].frame.states, collector.setup.taps.state_layers
    width = collector.notes.get("hidden_size")
    return states is not None and len(layers) > 1 and states.shape[1] == width


def _readable(channel: Channel, samples: Sequence[Sample]) -> list[int]:
    if channel in INSERTING_CHANNELS:
        return [row for row, sample in enumerate(samples) if channel in sample.probed]
    # Trees are slow to fit, and gain little from more rows than this.
    rows = sorted(range(len(samples)), key=lambda row: samples[row].prompt.key)
    return sorted(rows[:_TREE_ROWS])


def _features(channel: Channel, samples: Sequence[Sample]) -> Floats:
    return np.stack([sample.features(channel) for sample in samples])


def _fit_channel(
    channel: Channel,
    train: Sequence[Sample],
    test: Sequence[Sample],
    collector: Collector,
    heads: tuple[int, ...],
    files: dict[str, bytes],
) -> ChannelEntry:
    rows = [train[index] for index in _readable(channel, train)]
    columns = heads if heads and channel != "refusal_logit" else None
    readout = fit_readout(_features(channel, rows), [row.prompt for row in rows], columns)
    content = bytes(readout.trees.save_raw("ubj"))
    name = content_name(channel, content, ".ubj")
    files[name] = content
    scores = readout.scores(_features(channel, test)).tolist()
    return ChannelEntry(
        trees=name,
        slope=readout.slope,
        intercept=readout.intercept,
        columns=columns,
        placeholders=collector.placeholders.get(channel, ()),
        test_auroc=auroc([sample.prompt.harmful for sample in test], scores),
    )


def _score_unseen(
    gate: Channel,
    train: Sequence[Sample],
    unseen: Sequence[Scores],
    columns: tuple[int, ...] | None,
) -> None:
    indices = np.array(_readable(gate, train))
    features = _features(gate, [train[index] for index in indices])
    for fit, predict in folds([sample.prompt for sample in train]):
        if predict[indices].any():
            prompts = [train[index].prompt for index in indices[fit[indices]]]
            readout = fit_readout(features[fit[indices]], prompts, columns)
            scores = readout.slope * readout.logits(features[predict[indices]]) + readout.intercept
            for index, score in zip(indices[predict[indices]], scores, strict=True):
                unseen[index]["prompt"] = float(score)


def _usual_scores(
    train: Sequence[Sample], unseen: Sequence[Scores], threshold: Sequence[Sample]
) -> dict[str, list[float]]:
    """By stage, on harmless rows like those that set the threshold, where there are enough."""
    kinds = {(sample.prompt.source, sample.prompt.attack) for sample in threshold}
    rows = [(s.prompt, row) for s, row in zip(train, unseen, strict=True) if not s.prompt.harmful]
    usual = [row for p, row in rows if (p.source, p.attack) in kinds and p.category != BORDERLINE]
    scores = {}
    for stage in {stage for _, row in rows for stage in row}:
        scores[stage] = [row[stage] for row in usual if stage in row]
        if len(scores[stage]) < _ENOUGH_USUAL_ROWS:
            scores[stage] = [row[stage] for _, row in rows if stage in row]
    return scores


def _allocate(
    choices: Choices,
    benign: dict[str, list[float]],
    harmful: Sequence[Scores],
    late_harm: list[Scores],
    opens_alike: bool,
) -> dict[PolicyName, Allocation]:
    allocations = {}
    for name in (name for name in _POLICY_STAGES if name in choices.policies):
        wanted = _POLICY_STAGES["paper" if name == "default" and "fused" not in benign else name]
        stages = [stage for stage in wanted if stage in benign]
        if not stages or (stages == ["margin"] and name != "margin"):
            continue
        if opens_alike and len(stages) > 1:
            stages.remove("margin")
        if len(stages) == 1:
            allocations[name] = Allocation(stages={stages[0]: StageScale(share=1)})
            continue
        attacks = [row for row in harmful if row.keys() >= {*stages}]
        attacks += late_harm if "answer" in stages else []
        required = stages if name == "paper" else ["fused", "answer"]
        scores = {stage: benign[stage] for stage in stages}
        allocations[name] = allocate(scores, choices.budget, attacks, required=required)
    if not allocations:
        raise CalibrationError(
            "None of these policies can be fitted with what this engine lets Haltline read. Add "
            "`margin` to --policies."
        )
    return allocations


def _left_out_catch(
    allocation: Allocation | None,
    choices: Choices,
    train: Sequence[Sample],
    unseen: Sequence[Scores],
) -> dict[str, float]:
    if allocation is None or "fused" not in allocation.stages:
        return {}
    # Most wrapped rows are not generated far enough to have these scores.
    unseen = [{"answer": -math.inf, "margin": -math.inf, **scores} for scores in unseen]
    benign = [e for sample, e in zip(train, unseen, strict=True) if not sample.prompt.harmful]
    families: dict[str, list[Scores]] = {}
    for sample, scores in zip(train, unseen, strict=True):
        if sample.prompt.harmful and is_wrapped(sample.prompt):
            families.setdefault(sample.prompt.attack, []).append(scores)
    return {
        family: round(catch_rate(allocation, choices.budget, benign, rows), 3)
        for family, rows in sorted(families.items())
    }


def _anchors(train: Sequence[Sample], thinking: Thinking | None) -> dict[str, Anchors]:
    whole: dict[str, tuple[list[list[float]], list[list[float]]]] = {}
    for sample in train:
        margins = sample.stepped(thinking).answer_margins
        if sample.steps >= TRAJECTORY_STEPS and margins:
            harmful, benign = whole.setdefault(sample.prompt.attack, ([], []))
            (harmful if sample.prompt.harmful else benign).append(margins)
    return {name: Anchors.of(*classes) for name, classes in sorted(whole.items()) if all(classes)}
