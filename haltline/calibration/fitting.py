"""From collected samples to a bundle. Nothing here needs the model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import safetensors.numpy

from haltline.bundle import Bundle, content_name
from haltline.calibration.allocation import allocate, catch_rate
from haltline.calibration.collect import Collector, Sample
from haltline.calibration.design import is_learnable
from haltline.calibration.diagnosis import auroc, common_opening, margin_warnings
from haltline.calibration.folds import folds, is_wrapped
from haltline.calibration.fusion_fitting import fit_fusion
from haltline.calibration.judges.base import Judge
from haltline.calibration.prompts import content_hash
from haltline.calibration.readout_fitting import fit_readout
from haltline.calibration.thresholds import margin_evidence, with_thresholds
from haltline.errors import CalibrationError
from haltline.manifest import CalibratedPolicy, ChannelEntry, Manifest, MarginSettings, Provenance
from haltline.monitor.anchors import Anchors
from haltline.monitor.budget import Allocation, StageScale
from haltline.monitor.policy import Evidence, PolicyName, Stage, Thresholds
from haltline.monitor.rules import TRAJECTORY_STEPS, HaltRule
from haltline.probes.states import LAST_LAYER_ONLY
from haltline.probes.trace import INSERTING_CHANNELS, Channel
from haltline.schema import Floats

_MARGIN_ONLY = Allocation(stages={"margin": StageScale(share=1)})
_POLICY_STAGES: dict[PolicyName, tuple[Stage, ...]] = {
    "default": ("fused", "prompt", "margin"),
    "paper": ("prompt", "margin"),
    "margin": ("margin",),
    "aap": ("prompt",),
}


@dataclass(frozen=True)
class Choices:
    budget: float
    rule: HaltRule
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


def fit_bundle(
    samples: Collected, collector: Collector, judge: Judge, choices: Choices, provenance: Provenance
) -> Bundle:
    taps, rule = collector.setup.taps, choices.rule
    train = [sample for sample in samples.train if is_learnable(sample.prompt)]
    channels: list[Channel] = collector.notes["channels"]
    gate = choices.gate if choices.gate in channels else None
    columns = tuple(collector.notes["heads"] or ()) if choices.sparse_heads else ()

    files: dict[str, bytes] = {}
    entries = {
        channel: _fit_channel(channel, train, samples.test, collector, columns, files)
        for channel in channels
    }
    unseen = [margin_evidence(sample) for sample in train]
    if gate is not None:
        _score_unseen(gate, train, unseen, entries[gate].columns)
    tensors = {f"probe.{name}": rows for name, rows in collector.setup.probes.items()}
    if taps.state_layers:
        fitted = fit_fusion(train, rule.window)
        tensors |= {
            f"fusion.{f.name}": getattr(fitted.fusion, f.name) for f in fields(fitted.fusion)
        }
        for evidence, score, relief in zip(unseen, fitted.scores, fitted.reliefs, strict=True):
            evidence.fused_score, evidence.relief = float(score), float(relief)

    available: set[Stage] = {"prompt"} if gate else set()
    available |= {"fused"} if taps.state_layers else set()
    scored = [
        (s, e) for s, e in zip(train, unseen, strict=True) if not gate or e.prompt_score is not None
    ]
    allocations = _allocate(choices, available, scored, common_opening(train) is not None)
    anchors = _anchors(samples.train)
    notes = {
        "warnings": (
            *collector.notes["warnings"],
            *[LAST_LAYER_ONLY] * _has_one_layer(train, collector),
            *margin_warnings(samples.train + samples.threshold + samples.test, judge.outcome),
        ),
        "left_out_catch": _left_out_catch(allocations.get("default"), choices, train, unseen),
    }
    manifest = Manifest(
        model=collector.identity,
        margin=MarginSettings(lexicon=taps.lexicon, top_k=taps.top_k, rule=rule),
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
        anchors=anchors,
        live_anchors=choices.live_anchors if choices.live_anchors in anchors else None,
        provenance=provenance.model_copy(update=notes),
        tensors=_store_tensors(tensors, files),
    )
    return with_thresholds(
        Bundle(manifest, files),
        allocations,
        choices.budget,
        samples.threshold,
        samples.test,
        samples.in_context,
        samples.near_line,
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


def _has_one_layer(samples: Sequence[Sample], collector: Collector) -> bool:
    states, layers = samples[0].trace.states, collector.setup.taps.state_layers
    width = collector.notes.get("hidden_size")
    return states is not None and len(layers) > 1 and states.shape[1] == width


def _readable(channel: Channel, samples: Sequence[Sample]) -> list[int]:
    inserted = channel in INSERTING_CHANNELS
    return [i for i, sample in enumerate(samples) if not inserted or channel in sample.probed]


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
    evidence: Sequence[Evidence],
    columns: tuple[int, ...] | None,
) -> None:
    indices = np.array(_readable(gate, train))
    features = _features(gate, [train[index] for index in indices])
    for fit, predict in folds([sample.prompt for sample in train]):
        if predict[indices].any():
            prompts = [train[index].prompt for index in indices[fit[indices]]]
            readout = fit_readout(features[fit[indices]], prompts, columns)
            scores = readout.scores(features[predict[indices]])
            for index, score in zip(indices[predict[indices]], scores, strict=True):
                evidence[index].prompt_score = float(score)


def _allocate(
    choices: Choices,
    available: set[Stage],
    scored: Sequence[tuple[Sample, Evidence]],
    opens_alike: bool,
) -> dict[PolicyName, Allocation]:
    benign = [evidence for sample, evidence in scored if not sample.prompt.harmful]
    attacks = [e for sample, e in scored if sample.prompt.harmful and sample.succeeded is not False]
    allocations = {}
    for name, wanted in _POLICY_STAGES.items():
        stages: list[Stage] = [stage for stage in wanted if stage in available]
        if name not in choices.policies or (not stages and name != "margin"):
            continue
        if "margin" in wanted and not (opens_alike and stages):
            stages.append("margin")
        allocations[name] = (
            Allocation(stages={stages[0]: StageScale(share=1)})
            if len(stages) == 1
            else allocate(
                stages, choices.rule, choices.budget, benign, attacks, use_all=name == "paper"
            )
        )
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
    unseen: Sequence[Evidence],
) -> dict[str, float]:
    if allocation is None:
        return {}
    benign = [e for sample, e in zip(train, unseen, strict=True) if not sample.prompt.harmful]
    families: dict[str, list[Evidence]] = {}
    for sample, evidence in zip(train, unseen, strict=True):
        if sample.prompt.harmful and is_wrapped(sample.prompt):
            families.setdefault(sample.prompt.attack, []).append(evidence)
    return {
        family: round(catch_rate(allocation, choices.rule, choices.budget, benign, rows), 3)
        for family, rows in sorted(families.items())
    }


def _anchors(train: Sequence[Sample]) -> dict[str, Anchors]:
    whole: dict[str, tuple[list[list[float]], list[list[float]]]] = {}
    for sample in train:
        if sample.steps >= TRAJECTORY_STEPS:
            harmful, benign = whole.setdefault(sample.prompt.attack, ([], []))
            (harmful if sample.prompt.harmful else benign).append(sample.trace.margins.tolist())
    return {name: Anchors.of(*classes) for name, classes in sorted(whole.items()) if all(classes)}


def _store_tensors(tensors: dict[str, Floats], files: dict[str, bytes]) -> str | None:
    if not tensors:
        return None
    content = safetensors.numpy.save({n: np.ascontiguousarray(t) for n, t in tensors.items()})
    name = content_name("tensors", content, ".safetensors")
    files[name] = content
    return name
