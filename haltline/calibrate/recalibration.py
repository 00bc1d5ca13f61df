"""`haltline calibrate --from`: reset a bundle's thresholds, and refit nothing."""

import argparse
from collections.abc import Sequence

from haltline.bundle.margin_options import has_margin_arguments
from haltline.bundle.store import Bundle
from haltline.calibrate.collect.plan import with_whole_answer
from haltline.calibrate.collect.samples import Job
from haltline.calibrate.collect.workspace import inserting, load_prompts, open_workspace
from haltline.calibrate.fit.bundles import provenance_of
from haltline.calibrate.judges.options import judge_from_arguments
from haltline.calibrate.judges.outcomes import check_judge, judged
from haltline.calibrate.thresholds import with_thresholds
from haltline.data.splits import split
from haltline.errors import InputError


def recalibrate(bundle: Bundle, args: argparse.Namespace, engine_flags: Sequence[str]) -> Bundle:
    manifest = bundle.manifest
    if has_margin_arguments(args):
        raise InputError("--from keeps the bundle's lexicon, top-k, window and crossing.")
    if args.corpus:
        raise InputError("--from refits nothing, so it has no use for --corpus. Give --data.")
    if not args.data:
        if args.budget is None:
            raise InputError("--from needs new benign prompts (--data), a new --budget, or both.")
        return for_budget(bundle, args.budget)

    budget = args.budget or manifest.budget
    prompts = load_prompts(args).prompts
    splits = split(prompts, budget, len(prompts), with_training=False)
    judge = judge_from_arguments(args)
    check_judge(judge)
    steps = manifest.margin.rule.steps
    channels = tuple(channel for channel in inserting(bundle) if channel == manifest.gate)
    jobs = [
        Job(prompt, max(steps, judge.answer_tokens) if prompt.harmful else steps, channels)
        for prompt in splits.threshold + splits.test
    ]
    if bundle.follows_answers:
        jobs = list(map(with_whole_answer, jobs))
    with open_workspace(args, engine_flags, manifest.model.name) as workspace:
        ids = manifest.margin.lexicon.union
        collector = workspace.collector_for(bundle, args, args.temperature, ids)
        collector.remember()
        samples = judged(collector.collect(jobs, workspace.model), judge, workspace.run)

    fresh, before = provenance_of(samples, collector, judge), manifest.provenance
    fitted_on = {
        name: n for name, n in before.sources.items() if not name.endswith(" (thresholds)")
    }
    sources = fitted_on | {f"{name} (thresholds)": n for name, n in fresh.sources.items()}
    provenance = fresh.model_copy(update={"sources": sources, "warnings": before.warnings})
    count = len(splits.threshold)
    return with_thresholds(
        bundle.with_manifest(model=collector.identity, provenance=provenance),
        {name: policy.allocation for name, policy in manifest.policies.items()},
        budget,
        samples[:count],
        samples[count:],
    )


def for_budget(bundle: Bundle, budget: float) -> Bundle:
    """The bundle keeps its benign levels for this. Its measured rates no longer hold."""
    policies = {
        name: policy.model_copy(update={"thresholds": policy.thresholds_for(budget), "rates": {}})
        for name, policy in bundle.manifest.policies.items()
    }
    provenance = bundle.manifest.provenance.model_copy(update={"left_out_catch": {}})
    return bundle.with_manifest(budget=budget, policies=policies, provenance=provenance)
