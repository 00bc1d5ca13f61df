"""`haltline calibrate --from`: reset a bundle's thresholds, and refit nothing."""

import argparse
from collections.abc import Sequence

from haltline.bundle.margin_options import has_margin_arguments
from haltline.bundle.store import MANIFEST, Bundle, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.workspace import load_prompts, open_workspace, taken
from haltline.calibrate.fit.bundles import provenance_of
from haltline.calibrate.judges.options import check_judge, judge_from_arguments
from haltline.calibrate.plan import as_judged_by
from haltline.calibrate.thresholds import with_thresholds
from haltline.data.splits import split
from haltline.errors import InputError


def recalibrate(bundle: Bundle, args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    manifest = bundle.manifest
    if has_margin_arguments(args):
        raise InputError("--from keeps the bundle's lexicon, top-k, window and crossing.")
    if args.corpus or args.recipe or args.keep:
        raise InputError(
            "--from refits nothing, so it has no use for --corpus, --recipe or --keep."
        )
    if not args.data:
        if args.budget is None:
            raise InputError("--from needs new benign prompts (--data), a new --budget, or both.")
        new = for_budget(bundle, args.budget)
        if (args.out / MANIFEST).exists() and not args.replace:
            there = load_bundle(args.out)
            # One that differs only in its budget can be made again at any time.
            if for_budget(there, args.budget).manifest != new.manifest:
                raise taken(args.out, there)
        new.save(args.out)
        return

    budget, prompts = args.budget or manifest.budget, load_prompts(args).prompts
    rows = split(prompts, budget, len(prompts), with_training=False)
    judge = judge_from_arguments(args)
    check_judge(judge)
    with open_workspace("thresholds", args, engine_flags, bundle) as workspace:
        workspace.check_out()
        settings = workspace.settings_for(args.temperature, manifest.margin.lexicon.union)
        collector = Collector(workspace, settings)
        rows = collector.collect([as_judged_by(bundle, row, judge.answer_tokens) for row in rows])
        workspace.run.set_rows(workspace.job, rows := collector.judged(rows, judge))

        before, fresh = manifest.provenance, provenance_of(rows, settings)
        sources = {s: n for s, n in before.sources.items() if not s.endswith(" (thresholds)")}
        sources |= {f"{name} (thresholds)": n for name, n in fresh.sources.items()}
        changes = fresh.model_dump(include={"data_hash", "temperature", "left_out_catch"})
        changes |= {"sources": sources, "judge": judge.name, "outcome": judge.outcome}
        provenance = before.model_copy(update=changes)
        bundle = bundle.with_manifest(model=settings.identity, provenance=provenance)
        allocations = {name: policy.allocation for name, policy in manifest.policies.items()}
        workspace.save(with_thresholds(bundle, allocations, budget, collector.samples(rows)))


def for_budget(bundle: Bundle, budget: float) -> Bundle:
    """The bundle keeps its benign scores for this. Its measured rates no longer hold."""
    policies = {
        name: policy.model_copy(update={"thresholds": policy.thresholds_for(budget), "rates": {}})
        for name, policy in bundle.manifest.policies.items()
    }
    provenance = bundle.manifest.provenance.model_copy(update={"left_out_catch": {}})
    return bundle.with_manifest(budget=budget, policies=policies, provenance=provenance)
