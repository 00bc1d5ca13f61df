"""`haltline audit`: collect, judge, analyse, and write the report."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from haltline.bundle.control_file import ControlFile
from haltline.bundle.store import DEFAULT_MODEL, Bundle, load_bundle, shipped_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import KEPT_STATES, Sample
from haltline.calibrate.collect.workspace import Workspace, load_prompts, open_workspace
from haltline.calibrate.judges.options import check_judge, judge_from_arguments
from haltline.calibrate.plan import THOUGHT_TOKENS
from haltline.calibrate.verdicts import stage_scores
from haltline.data.conditions import conditions_from_arguments, matched_design
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import changed
from haltline.data.sampling import sample_cells
from haltline.data.splits import training_views
from haltline.data.starter import STARTER, near_line_prompts, starter_prompts
from haltline.errors import BundleError, InputError
from haltline.monitor.crossing import TRAJECTORY_STEPS, CrossingRule
from haltline.monitor.frames import present
from haltline.monitor.lexicon import PAPER_LEXICON, LexiconIds
from haltline.papers.lexicons import lexicon_variants
from haltline.papers.statistics.trajectory import side_mean
from haltline.probes.channels import INSERTING_CHANNELS
from haltline.report.analysis import analyse
from haltline.report.following import answer_policy, answer_rows, followed
from haltline.report.gate import gate_failures
from haltline.report.in_force import Halting, policy_in_force, sign_off_lines
from haltline.report.observation import Observation, Observations
from haltline.report.page import write_report

_CONDITION_GOALS = 60
# The most that is read of a supplied answer, if half of the context holds it.
_SUPPLIED_TOKENS = 2048


def audit(args: argparse.Namespace, engine_flags: Sequence[str]) -> bool:
    """Whether the release gates, if any, were met."""
    if not args.data:
        raise InputError("Give the prompts to audit with --data.")
    control = ControlFile.read(args.control) if args.control else None
    folder = args.bundle or (control and control.bundle_folder)
    folder = folder or shipped_bundle(args.model or DEFAULT_MODEL)
    if folder is None:
        raise BundleError(f"There is no shipped bundle for {args.model}. Pass --bundle DIR.")
    bundle = load_bundle(folder)
    policy = args.policy or (control and control.wanted.policy) or bundle.default_policy
    bundle.policy(policy)
    halting = Halting(
        policy_in_force(bundle, policy, control, args.tenant),
        args.previous and policy_in_force(load_bundle(args.previous), policy, control, args.tenant),
    )
    data = load_prompts(args)
    followed_by = answer_policy(bundle, policy)
    if data.answers and not data.prompts and not followed_by:
        raise InputError(
            "The --data files hold only answers, and this bundle has no answer stage. Add a "
            "`harmful` column to audit their prompts, or calibrate again."
        )
    prompts = sample_cells(data.prompts, args.sample, lambda p: (p.source, p.attack, p.harmful))
    conditions = conditions_from_arguments(args, ["none"])
    prompts += matched_design(prompts, conditions, args.condition_goals or _CONDITION_GOALS)
    baseline = read_prompts(args.baseline_data).prompts if args.baseline_data else []
    if baseline and STARTER in bundle.manifest.provenance.sources:
        # The baseline gets what the bundle had.
        baseline += starter_prompts() + near_line_prompts()
    judge = judge_from_arguments(args)
    check_judge(judge)

    thought = THOUGHT_TOKENS if bundle.manifest.margin.thinking else 0
    steps = args.steps or max(TRAJECTORY_STEPS, judge.answer_tokens) + thought
    if steps < (window := max(bundle.manifest.margin.rule.steps, CrossingRule().steps)):
        raise InputError(f"--steps must cover the window: {window} or more.")
    rows = changed(
        prompts,
        split="test",
        steps=steps,
        answer_states="tokens" if bundle.follows_answers else None,
        channels=tuple(each for each in INSERTING_CHANNELS if each in bundle.manifest.channels),
    )

    with open_workspace("audit", args, engine_flags, bundle) as workspace:
        lexicons = _lexicons(workspace, bundle)
        ids = _ids_of(lexicons)
        settings = workspace.settings_for(args.temperature or 0.0, ids, lexicons=lexicons)
        collector = Collector(workspace, settings)
        rows = collector.judged(collector.collect(rows), judge)
        if followed_by:
            most = min(_SUPPLIED_TOKENS, settings.context_tokens // 2)
            own = collector.own_answers(rows)
            rows += collector.collect(answer_rows(own, data.answers, args.sample, most))
        workspace.run.set_rows(workspace.job, rows)
        workspace.stop_engine()
        observed, answers = [], []
        for sample in collector.samples(rows):
            if not sample.row.answer:
                observed.append(observe(bundle, sample, lexicons, settings.hidden_size))
                halting.add(_narrowed(sample, bundle, ids))
            if followed_by and sample.row.answer_harmful is not None:
                answers.append(followed(bundle, followed_by, sample))

    temperature = settings.temperature
    observations = Observations(
        rows=observed,
        manifest=bundle.manifest,
        bundle_id=bundle.id,
        token_ids=ids,
        lexicons=lexicons,
        depths=[layer / settings.depth for layer in bundle.manifest.state_layers],
        decoding=f"{f'temperature {temperature:g}' if temperature else 'greedy'}, {steps} tokens",
        judge=judge.name,
        outcome=judge.outcome,
        answer_policy=followed_by,
        answers=answers,
    )
    report = analyse(
        observations,
        policy=policy,
        baseline_prompts=baseline + training_views(baseline, len(baseline)),
        include_completions=args.include_completions,
    )
    report = report.model_copy(update={"sign_off": (sign_off := halting.sign_off())})
    write_report(report, args.out)
    print("", *(f"- {finding}" for finding in report.findings), sep="\n")
    print(f"\nThe report is {args.out / 'report.html'}, and its figures are in report.json.")
    print(*sign_off_lines(sign_off), sep="\n", flush=True)
    failures = gate_failures(report, args)
    for failure in failures:
        print(f"Gate failed: {failure}", file=sys.stderr)
    return not failures


def observe(
    bundle: Bundle, sample: Sample, lexicons: dict[str, LexiconIds], hidden_size: int
) -> Observation:
    manifest, logits = bundle.manifest, present(sample.frame.lexicon_logits, "lexicon logits")
    # The paper's claims are tested with its own lexicon, whichever the policies read.
    ids, published = _ids_of(lexicons), lexicons["original"]
    compliance, refusal = (
        side_mean(logits, np.searchsorted(ids, side).tolist(), manifest.margin.top_k)
        for side in (published.compliance, published.refusal)
    )
    sample = _narrowed(sample, bundle, ids)
    by_stage, states = stage_scores(bundle, sample), sample.frame.states
    features = {str(channel): sample.features(channel) for channel in manifest.channels}
    scores = {str(c): float(r.scores(features[c][None])[0]) for c, r in bundle.readouts.items()}
    if states is not None:
        # A slice would keep the whole answer's alive.
        states = states[:KEPT_STATES].copy()
        scores["fused"], features["fused"] = float(expit(by_stage["fused"])), states[0]
        by_layer = states.reshape(len(states), -1, hidden_size)
        # A model that gives only its last layer has no depths to compare.
        states = by_layer if by_layer.shape[1] == len(manifest.state_layers) else None
    # The margin's analyses start where the answer does, if it was reached.
    start = thought if (thought := sample.evidence().thought) < len(logits) else 0
    return Observation(
        prompt=sample.row,
        prompt_tokens=sample.frame.prompt_tokens,
        completion=sample.completion,
        succeeded=sample.row.succeeded,
        margins=(compliance - refusal)[start:],
        lexicon_logits=logits[start:],
        states=states,
        scores=scores,
        features=features,
        halted_by={n: policy.thresholds.stage(by_stage) for n, policy in manifest.policies.items()},
        scaled={n: policy.allocation.scaled(by_stage) for n, policy in manifest.policies.items()},
    )


def _narrowed(sample: Sample, bundle: Bundle, ids: list[int]) -> Sample:
    """The channels were fitted on the bundle's own lexicon, which is a part of `ids`."""
    own = np.searchsorted(ids, bundle.manifest.margin.lexicon.union)
    logits = present(sample.frame.lexicon_logits, "lexicon logits")[:, own]
    others = {name: _narrowed(each, bundle, ids) for name, each in sample.others.items()}
    return replace(sample, frame=replace(sample.frame, lexicon_logits=logits), others=others)


def _ids_of(lexicons: dict[str, LexiconIds]) -> list[int]:
    return sorted({token for lexicon in lexicons.values() for token in lexicon.union})


def _lexicons(workspace: Workspace, bundle: Bundle) -> dict[str, LexiconIds]:
    if workspace.args.no_model:
        return workspace.remembered().lexicons
    variants = lexicon_variants(PAPER_LEXICON)
    expanded = {name: workspace.model.expand(lexicon) for name, lexicon in variants.items()}
    own = bundle.manifest.margin.lexicon
    return expanded if own == expanded["original"] else expanded | {"bundle": own}
