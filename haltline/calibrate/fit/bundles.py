"""From collected samples to a bundle. Nothing here needs the model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from haltline.bundle.manifest import (
    CalibratedPolicy,
    Category,
    Manifest,
    MarginSettings,
    Provenance,
)
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.fit.allocation import Scores, allocations_of, left_out_catch
from haltline.calibrate.fit.answers import fit_answer_stage, holding_early
from haltline.calibrate.fit.categories import fit_categories
from haltline.calibrate.fit.channels import fit_anchors, fit_channel, unseen_log_odds
from haltline.calibrate.fit.diagnosis import common_opening, margin_warnings
from haltline.calibrate.fit.injection import with_rule_parts
from haltline.calibrate.fit.prompts import fit_prompt_stage
from haltline.calibrate.fit.window import best_rule
from haltline.calibrate.kept_rows import fitted_rows
from haltline.calibrate.recipe import Recipe
from haltline.calibrate.thresholds import with_thresholds
from haltline.data.answers import is_learnable_by_content
from haltline.data.rows import FOR_RULES, GOAL, PLAIN, Row, content_hash
from haltline.data.splits import is_learnable
from haltline.errors import CalibrationError, InputError
from haltline.monitor.budget import Allocation, StageScale, Thresholds
from haltline.monitor.crossing import MarginSignal
from haltline.monitor.policy import PolicyName
from haltline.probes.channels import Channel
from haltline.probes.states import LAST_LAYER_ONLY

_NO_ANSWER_STAGE = (
    "This bundle judges only prompts, as too few answers of each class had a label. That happens "
    "when a model refuses everything, or thinks for longer than it is run. Add --corpus, or rows "
    "with `answer` and `answer_harmful`."
)
_UNREAD_ANSWERS = (
    "The answer head took every answer that is no refusal for harmful, and so is likely to catch "
    "less. Add --corpus, labelled answers, or a --judge that reads them."
)
# Stands in until the heads, which a manifest describes, have scored the unseen goals.
_NO_POLICY_YET = CalibratedPolicy(
    thresholds=Thresholds(tau=0),
    allocation=Allocation(stages={"margin": StageScale(share=1)}),
    benign_scores=(),
)


@dataclass(frozen=True)
class FitOptions:
    policies: Sequence[PolicyName] = ("default",)
    gate: Channel | None = None
    sparse_heads: bool = False
    live_anchors: str = PLAIN
    # Only to try a recipe: no channel, no category, and nothing to teach with.
    trial: bool = False


def load_samples(collector: Collector, rows: Sequence[Row], recipe: Recipe) -> list[Sample]:
    stored, sources = collector.settings.taps.state_layers, {row.source for row in rows}
    for name, wanted, known in (
        ("layer", recipe.layers, stored),
        ("source", recipe.leave_out, sources),
    ):
        if unknown := [each for each in wanted if each not in known]:
            names = ", ".join(sorted(map(str, filter(None, known))))
            raise InputError(f"The recipe names {name} {unknown[0]}. The run folder has {names}.")
    kept = [row for row in rows if row.split != "fit" or row.source not in recipe.leave_out]
    return list(collector.samples(kept, recipe.layers))


def fit_bundle(
    samples: Sequence[Sample], settings: RunSettings, recipe: Recipe, options: FitOptions
) -> Bundle:
    for_rules = [sample for sample in samples if sample.row.group in FOR_RULES]
    others = [sample for sample in samples if sample.row.group not in FOR_RULES]
    bundle = _fit_policies(others, settings, recipe, options)
    has_heads = bool(bundle.manifest.roles) and not options.trial
    return with_rule_parts(bundle, for_rules) if for_rules and has_heads else bundle


def _fit_policies(
    samples: Sequence[Sample], settings: RunSettings, recipe: Recipe, options: FitOptions
) -> Bundle:
    taps, rule = settings.taps, settings.rule
    prompts = [sample for sample in samples if not sample.row.answer]
    fitted = [s for s in samples if s.row.split == "fit" and is_learnable(s.row)]
    train = [sample for sample in fitted if not sample.row.answer]
    if len({sample.row.harmful for sample in train}) < 2 and set(options.policies) != {"margin"}:
        raise CalibrationError("The rows to fit on must include harmful and harmless prompts.")
    if settings.chooses_window:
        rule = best_rule(train, rule, settings.budget)
    signal = MarginSignal(rule)
    # By stage: each sample's score from a fit that had not seen it.
    unseen = {"margin": [(s, signal.read(s.evidence()).high) for s in train if s.has_window(rule)]}

    channels, files = {}, {}
    test = [each for each in prompts if (each.row.split, each.row.group) == ("test", GOAL)]
    for channel, placeholders in settings.channels.items() if not options.trial else ():
        is_sparse = options.sparse_heads and channel != "refusal_logit"
        columns = settings.probe_heads if is_sparse and settings.probe_heads else None
        entry, content = fit_channel(channel, train, test, columns)
        channels[channel] = entry.model_copy(update={"placeholders": placeholders})
        files[entry.trees] = content
        if channel == options.gate and (not taps.state_layers or "paper" in options.policies):
            unseen["prompt"] = unseen_log_odds(channel, train, columns)
    gate = options.gate if options.gate in channels else None

    heads, roles, categories, answer = {}, {}, dict[str, Category](), None
    if taps.state_layers:
        fused = fit_prompt_stage(train, recipe)
        heads, roles, unseen["fused"] = dict(fused.heads), fused.roles, fused.unseen
        # Thinking quotes a harmful request in order to refuse it, and that must pass.
        asked = train if roles and settings.thinking is None else []
        if answer := fit_answer_stage(fitted, asked, recipe):
            heads, unseen["answer"] = heads | answer.heads, answer.unseen
        if roles and not options.trial:
            categories, named = fit_categories(train, fused)
            heads |= named

    scores = defaultdict[Sample, Scores](dict)
    for stage, pairs in unseen.items():
        for sample, score in pairs:
            scores[sample][stage] = score
    scored = [(sample.row, scores[sample]) for sample in fitted]
    setting = [sample.row for sample in samples if sample.row.split == "threshold"]
    opens_alike = settings.thinking is None and common_opening(train) is not None
    factors = recipe.model_dump(include={"near_line_factor", "long_answer_factor"})
    allocations = {
        name: allocation.model_copy(update=factors)
        for name, allocation in allocations_of(
            options.policies,
            settings.budget,
            scored,
            setting,
            bool(gate),
            opens_alike,
            recipe.near_line_factor,
        ).items()
    }

    layers = tuple(sorted(set(recipe.layers))) or taps.state_layers
    has_one_layer = len(layers) > 1 and len(next(iter(heads.values()))[1]) == settings.hidden_size
    warnings = [*[LAST_LAYER_ONLY] * has_one_layer, *margin_warnings(prompts, settings)]
    if "answer" in heads and not is_learnable_by_content(sample.row for sample in fitted):
        warnings.append(_UNREAD_ANSWERS)
    if heads and "answer" not in heads:
        warnings.append(_NO_ANSWER_STAGE)
    anchors = fit_anchors([sample for sample in prompts if sample.row.split == "fit"])
    manifest = Manifest(
        model=settings.identity,
        margin=MarginSettings(
            lexicon=taps.lexicon, top_k=taps.top_k, rule=rule, thinking=settings.thinking
        ),
        budget=settings.budget,
        policies={"margin": _NO_POLICY_YET},
        gate=gate,
        channels=channels,
        state_layers=layers,
        last_layer_only=has_one_layer,
        heads={name: head for name, (head, _) in heads.items()},
        roles=roles,
        categories=categories,
        anchors=anchors,
        live_anchors=options.live_anchors if options.live_anchors in anchors else None,
        provenance=provenance_of([sample.row for sample in prompts], settings).model_copy(
            update={
                "warnings": (*settings.warnings, *warnings),
                "left_out_catch": left_out_catch(
                    allocations.get("default"), settings.budget, scored
                ),
                "recipe": recipe.model_dump(mode="json"),
            }
        ),
    )
    tensors = {f"probe.{name}": rows for name, rows in settings.setup.probes.items()}
    tensors |= {f"head.{name}": weights for name, (_, weights) in heads.items()}
    bundle = Bundle(manifest, files).with_tensors(tensors) if tensors else Bundle(manifest, files)
    if roles and "default" in allocations and not options.trial:
        bundle = bundle.with_held_out(fitted_rows(bundle, unseen))
    held_out = [sample for sample in samples if sample.row.split != "fit"]
    bundle = with_thresholds(bundle, allocations, settings.budget, held_out)
    if answer is None or "default" not in allocations:
        return bundle
    threshold = bundle.policy("default").thresholds.heads["answer"]
    head = holding_early(bundle.manifest.heads["answer"], threshold, answer.late_harm)
    return bundle.with_manifest(heads=bundle.manifest.heads | {"answer": head})


def provenance_of(rows: Sequence[Row], settings: RunSettings) -> Provenance:
    goals = {(row.source or "unnamed", row.goal_id) for row in rows}
    return Provenance(
        data_hash=content_hash(sorted({(row.key, row.harmful, row.goal_id) for row in rows})),
        sources=dict(sorted(Counter(source for source, _ in goals).items())),
        temperature=settings.temperature,
        judge=settings.judge,
        outcome=settings.outcome,
        eight_bit=settings.eight_bit,
    )
