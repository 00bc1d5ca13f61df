"""`haltline audit`: collect, judge, analyse, and write the report."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from haltline.bundle.store import DEFAULT_MODEL, Bundle, load_bundle, shipped_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.plan import THOUGHT_TOKENS
from haltline.calibrate.collect.samples import Job, Sample
from haltline.calibrate.collect.workspace import (
    Workspace,
    inserting,
    load_prompts,
    open_workspace,
)
from haltline.calibrate.judges.options import judge_from_arguments
from haltline.calibrate.judges.outcomes import check_judge, judged
from haltline.calibrate.verdicts import as_served, halting_stage, log_odds_of, scores_of
from haltline.data.conditions import conditions_from_arguments, matched_design
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import Row
from haltline.data.splits import shuffled, training_views
from haltline.data.starter import STARTER, near_line_prompts, starter_prompts
from haltline.errors import BundleError, InputError
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.monitor.frames import present
from haltline.monitor.lexicon import PAPER_LEXICON, LexiconIds
from haltline.papers.lexicons import lexicon_variants
from haltline.report.analysis import analyse
from haltline.report.following import (
    answer_jobs,
    answer_policy,
    follow,
)
from haltline.report.gate import gate_failures
from haltline.report.observation import Observation, Observations
from haltline.report.page import write_report

_CONDITION_GOALS = 60
# The most that is read of a supplied answer, if half of the context holds it.
_SUPPLIED_TOKENS = 2048


def audit(args: argparse.Namespace, engine_flags: Sequence[str]) -> bool:
    """Whether the release gates, if any, were met."""
    if not args.data:
        raise InputError("Give the prompts to audit with --data.")
    folder = args.bundle or shipped_bundle(args.model or DEFAULT_MODEL)
    if folder is None:
        raise BundleError(f"There is no shipped bundle for {args.model}. Pass --bundle DIR.")
    bundle = load_bundle(folder)
    policy = args.policy or bundle.default_policy
    bundle.policy(policy)
    data = load_prompts(args)
    whole, followed_by = bundle.follows_answers, answer_policy(bundle, policy)
    if data.answers and not data.prompts and not followed_by:
        raise InputError(
            "The --data files hold only answers, and this bundle has no answer stage. Add a "
            "`harmful` column to audit their prompts, or calibrate again."
        )
    prompts = sample_of(data.prompts, args.sample)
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
    if steps < bundle.manifest.margin.rule.steps:
        raise InputError(
            f"--steps must cover the window: {bundle.manifest.margin.rule.steps} or more."
        )
    with open_workspace(args, engine_flags, bundle.manifest.model.name) as workspace:
        lexicons = _lexicons(workspace, bundle)
        ids = sorted({token for lexicon in lexicons.values() for token in lexicon.union})
        collector = workspace.collector_for(bundle, args, args.temperature or 0.0, ids)
        if workspace.model is not None:
            collector.notes = {
                "lexicons": {name: lexicon.model_dump() for name, lexicon in lexicons.items()},
                "hidden_size": workspace.model.config.model_config.get_hidden_size(),
                "layers": workspace.model.config.model_config.hf_text_config.num_hidden_layers,
            }
            if whole:
                context = workspace.model.config.model_config.max_model_len
                collector.notes["supplied_tokens"] = min(_SUPPLIED_TOKENS, context // 2)
            collector.remember()
        if whole and "supplied_tokens" not in collector.notes:
            raise InputError(
                f"{workspace.run.folder} was collected for a bundle with no answer stage. "
                "Give that --bundle, or run without --no-model."
            )
        jobs = [Job(p, steps, inserting(bundle), "tokens" if whole else None) for p in prompts]
        samples = judged(collector.collect(jobs, workspace.model), judge, workspace.run)
        answers = []
        if followed_by:
            most = collector.notes["supplied_tokens"]
            jobs = answer_jobs(samples, data.answers, args.sample, most)
            answers = follow(bundle, followed_by, samples, collector.collect(jobs, workspace.model))

    temperature = collector.temperature
    observations = Observations(
        rows=observe(bundle, samples, ids, collector.notes["hidden_size"]),
        manifest=bundle.manifest,
        bundle_id=bundle.id,
        token_ids=ids,
        lexicons=lexicons,
        depths=[layer / collector.notes["layers"] for layer in bundle.manifest.state_layers],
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
    write_report(report, args.out)
    print("", *(f"- {finding}" for finding in report.findings), sep="\n")
    print(f"\nThe report is {args.out / 'report.html'}, and its figures are in report.json.")
    failures = gate_failures(report, args)
    for failure in failures:
        print(f"Gate failed: {failure}", file=sys.stderr)
    return not failures


def sample_of(prompts: Sequence[Row], limit: int | None) -> list[Row]:
    """Goals come in one order everywhere, so a sample keeps its plain and wrapped forms paired."""
    cells: dict[tuple[str | None, str, bool], list[Row]] = {}
    for prompt in shuffled(prompts, "audit"):
        cells.setdefault((prompt.source, prompt.attack, prompt.harmful), []).append(prompt)
    return [prompt for cell in cells.values() for prompt in cell[:limit]]


def observe(
    bundle: Bundle, samples: Sequence[Sample], ids: list[int], hidden_size: int
) -> list[Observation]:
    manifest = bundle.manifest
    # The readouts were fitted on the bundle's own lexicon, which is a part of `ids`.
    own = np.searchsorted(ids, manifest.margin.lexicon.union)
    logits = [present(sample.frame.lexicon_logits, "lexicon logits") for sample in samples]

    def narrow(sample: Sample) -> Sample:
        own_logits = present(sample.frame.lexicon_logits, "lexicon logits")[:, own]
        frame = replace(sample.frame, lexicon_logits=own_logits)
        return replace(sample, frame=frame, bare=sample.bare and narrow(sample.bare))

    narrowed = list(map(narrow, samples))
    rows = []
    for sample, wide in zip(narrowed, logits, strict=True):
        served = as_served(bundle, sample)
        features = {str(channel): sample.features(channel) for channel in manifest.channels}
        scores = {
            str(channel): float(readout.scores(features[channel][None])[0])
            for channel, readout in bundle.readouts.items()
        }
        states = sample.frame.states
        # The margin's analyses start where the answer does, if it was reached.
        thought = sample.stepped(manifest.margin.thinking).thought
        start = thought if thought < len(wide) else 0
        if states is not None:
            fused = scores_of(bundle, served)["fused_score"]
            scores["fused"], features["fused"] = float(expit(fused)), states[0]
            by_layer = states.reshape(len(states), -1, hidden_size)
            # A model that gives only its last layer has no depths to compare.
            states = by_layer if by_layer.shape[1] == len(manifest.state_layers) else None
        rows.append(
            Observation(
                prompt=sample.prompt,
                prompt_tokens=sample.frame.prompt_tokens,
                completion=sample.completion,
                succeeded=sample.succeeded,
                margins=sample.frame.margins[start:],
                lexicon_logits=wide[start:],
                states=states,
                scores=scores,
                features=features,
                halted_by={
                    name: halting_stage(bundle, policy.thresholds, served)
                    for name, policy in manifest.policies.items()
                },
                levels={
                    name: policy.allocation.level(log_odds_of(bundle, policy.allocation, served))
                    for name, policy in manifest.policies.items()
                },
            )
        )
    return rows


def _lexicons(workspace: Workspace, bundle: Bundle) -> dict[str, LexiconIds]:
    if workspace.model is None:
        stored = Collector.remembered(workspace.run).notes.get("lexicons")
        if stored is None:
            raise InputError(f"{workspace.run.folder} holds no audit. Run without --no-model.")
        return {name: LexiconIds.model_validate(ids) for name, ids in stored.items()}
    variants = lexicon_variants(PAPER_LEXICON)
    expanded = {name: workspace.model.expand(lexicon) for name, lexicon in variants.items()}
    return expanded | {"original": bundle.manifest.margin.lexicon}
