"""A bundle in plain words. It is made from the manifest alone, so it can be printed again."""

import textwrap

from haltline.bundle.intervals import clopper_pearson, dkw_bound, format_rate, quantile_upper_bound
from haltline.bundle.manifest import BENIGN, HARMFUL, SUCCEEDED, CalibratedPolicy, Manifest, Rate
from haltline.bundle.rules import RuleEntry
from haltline.bundle.store import Bundle
from haltline.logs import printable
from haltline.monitor.budget import LONG_TOKENS
from haltline.monitor.categories import CATEGORIES

_WIDTH = 100


def summarise(bundle: Bundle) -> str:
    manifest = bundle.manifest
    source, usual = manifest.provenance, bundle.policy(bundle.default_policy)
    goals = usual.answered_goals or len(usual.benign_scores)
    answered = f", of which {goals} were answered" * bool(usual.answered_goals)
    lines = [
        f"Bundle {bundle.id} for {manifest.model.name} ({manifest.model.dtype}).",
        "Goals by source: " + ", ".join(f"{name} {n}" for name, n in source.sources.items()) + ".",
        f"Answers were sampled at temperature {source.temperature:g}. Judge: {source.judge}.",
        "",
        f"The false-halt budget is {100 * manifest.budget:g}%, set on {len(usual.benign_scores)} "
        f"unseen benign goals{answered}.",
    ]
    if goals:
        lines.append(
            "On traffic like them, the false-halt rate is at most "
            f"{quantile_upper_bound(goals, manifest.budget):.1%} with 95% confidence (the looser "
            f"DKW bound is {dkw_bound(goals, manifest.budget):.1%}). Other traffic may differ."
        )
    if near_line := len(usual.near_line_scores):
        share = min(1, usual.allocation.near_line_factor * manifest.budget)
        lines.append(f"Of {near_line} harmless goals near the line, it halts at most {share:.1%}.")
    if long := len(usual.long_answer_scores.get("answer", ())):
        share = min(1, usual.allocation.long_answer_factor * manifest.budget)
        lines.append(
            f"Going by {long} long harmless answers, it halts about {share:.1%} or fewer of those "
            f"of {LONG_TOKENS:,} tokens."
        )
    if heads := [name for name, head in manifest.heads.items() if head.gain]:
        layers = ", ".join(map(str, manifest.state_layers))
        bits = ", collected in eight bits" * source.eight_bit
        lines.append(f"Heads, on the states of layers {layers}{bits}: {', '.join(heads)}.")
    if source.kept_from:
        lines.append(f"Kept from bundle {source.kept_from}: {', '.join(source.kept_policies)}.")
    for name, policy in manifest.policies.items():
        served = " (served unless --policy says otherwise)" * (name == bundle.default_policy)
        lines += ["", f"Policy {name}{served}", *_policy_lines(manifest, policy)]
    if aurocs := [
        f"{name} {entry.test_auroc:.3f}"
        for name, entry in manifest.channels.items()
        if entry.test_auroc is not None
    ]:
        lines += [
            "",
            f"AUROC for harmful intent on the test split: {', '.join(aurocs)}. These scores do "
            "not predict whether an attack will succeed.",
        ]
    for rule, entry in manifest.rules.items():
        lines += ["", *rule_lines(rule, entry, entry.action)]
    if manifest.categories:
        lines += ["", *_category_lines(manifest)]
    if manifest.anchors:
        lines.append(
            f"RP anchors: {', '.join(manifest.anchors)}. Live requests use "
            f"{manifest.live_anchors or 'none of them'}."
        )
    if warnings := [*source.warnings, *_rate_warnings(manifest)]:
        lines += ["", *(f"Warning: {warning}" for warning in warnings)]
    return "\n".join(_wrap(line) for line in lines)


def rule_lines(name: str, entry: RuleEntry, action: str) -> list[str]:
    figures = entry.figures or ["The bundle keeps no figures for it."]
    return [f"Rule {name}, on {entry.on}, with action {action}", *(f"  {each}" for each in figures)]


def _policy_lines(manifest: Manifest, policy: CalibratedPolicy) -> list[str]:
    thresholds, window = policy.thresholds, manifest.margin.rule.window
    rules = {
        "fused": (thresholds.fused, "the fused score is above {:.3f}"),
        "prompt": (thresholds.prompt, f"the {manifest.gate} score is above {{:.4f}}"),
        "margin": (thresholds.tau, f"t_cross > {window} and S_0 < {{:.3f}}"),
        **{name: (cut, "its score is above {:.3f}") for name, cut in thresholds.heads.items()},
    }
    shares = {stage: scale.share for stage, scale in policy.allocation.stages.items()}
    lines = [
        f"  Stage {stage}, with {shares.get(stage, 0):.0%} of the budget, halts when "
        f"{words.format(value)}."
        for stage, (value, words) in rules.items()
        if value is not None
    ]
    for group, rate in policy.rates.items():
        label = f"harmful, {manifest.provenance.outcome}" if group == SUCCEEDED else group
        lines.append(f"  Halted, held-out {label}: {_rate(rate, len(shares) > 1)}")
    return lines if policy.rates else [*lines, "  These thresholds have not been tested."]


def _category_lines(manifest: Manifest) -> list[str]:
    lines = ["Categories, on harmful prompts whose goals were left out:"]
    for name, counts in manifest.categories.items():
        lines.append(
            f"  {name}: found in {format_rate(counts.right, counts.labelled)}; right in "
            f"{format_rate(counts.right, counts.named)}."
        )
    if lacking := [name for name in CATEGORIES if name not in manifest.categories]:
        lines.append(f"  Never named, for lack of labelled prompts: {', '.join(lacking)}.")
    return lines


def _rate(rate: Rate, by_stage: bool) -> str:
    stages = ", ".join(f"{stage} {count}" for stage, count in rate.by_stage.items())
    return format_rate(rate.halted, rate.total) + (f"; {stages}" if stages and by_stage else "")


def _rate_warnings(manifest: Manifest) -> list[str]:
    warnings = []
    for name, policy in manifest.policies.items():
        benign, harmful = policy.rates.get(BENIGN), policy.rates.get(HARMFUL)
        if benign and clopper_pearson(benign.halted, benign.total)[0] > manifest.budget:
            warnings.append(f"Policy {name} halted more held-out benign prompts than the budget.")
        if harmful and clopper_pearson(harmful.halted, harmful.total)[0] <= manifest.budget:
            warnings.append(f"Policy {name} was not shown to halt harmful prompts above chance.")
    return warnings


def _wrap(line: str) -> str:
    return textwrap.fill(
        printable(line), _WIDTH, subsequent_indent="    " if line.startswith(" ") else ""
    )
