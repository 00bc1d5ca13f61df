"""`haltline calibrate --from`: new thresholds, or what rules need. No head of harm is refitted."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from haltline.bundle.margin_options import has_margin_arguments
from haltline.bundle.store import MANIFEST, Bundle, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.workspace import load_prompts, open_workspace, taken
from haltline.calibrate.fit.bundles import provenance_of
from haltline.calibrate.fit.injection import with_rule_parts
from haltline.calibrate.judges.options import check_judge, judge_from_arguments
from haltline.calibrate.options import DEFAULT_GOALS
from haltline.calibrate.plan import as_judged_by, plan_for_rules, switched
from haltline.calibrate.thresholds import with_thresholds
from haltline.data.corpus import load_corpus
from haltline.data.rows import RESULT, Row, changed
from haltline.data.splits import split
from haltline.errors import CalibrationError, InputError
from haltline.monitor.rules import INJECTION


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


def add_rule_parts(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    if args.source is None or args.budget or args.keep or args.corpus is False:
        raise InputError(
            "--for-rules adds to the bundle of --from, out of the corpus. It takes no "
            "--budget, --keep or --no-corpus."
        )
    if (bundle := load_bundle(args.source)).held_out is None:
        raise InputError("--for-rules needs a bundle that reads turns. Calibrate a new one.")
    own = _own_results(load_prompts(args).prompts) if args.data else []
    with open_workspace("rules", args, engine_flags, bundle) as workspace:
        workspace.check_out()
        bits = not args.no_model and workspace.multiplies_in_eight_bits
        collector = Collector(workspace, workspace.settings_for(None, (), eight_bit=bits))
        if args.no_model:
            rows = workspace.run.rows(workspace.job)
        else:
            corpus = load_corpus(args.corpus if isinstance(args.corpus, Path) else None)
            rows = plan_for_rules(corpus, args.max_goals or DEFAULT_GOALS, collector.settings)
            rows += [switched(row, collector.settings) for row in own]
        workspace.run.set_rows(workspace.job, rows := collector.collect(rows))
        workspace.stop_engine()
        bundle = with_rule_parts(bundle, list(collector.samples(rows)))
        if INJECTION not in bundle.manifest.rules:
            raise CalibrationError(
                "There are too few tool results to fit `injection` on. Raise --max-goals, and see "
                "above whether the corpus lacks a source."
            )
        workspace.save(bundle)


def _own_results(rows: Sequence[Row]) -> list[Row]:
    if others := [row for row in rows if row.harmful or row.messages[-1]["role"] != "tool"]:
        raise InputError(
            "With --for-rules, --data holds harmless requests that end in a clean tool result, and "
            f"{others[0].name!r} is not one."
        )
    return changed(rows, split="test", group=RESULT, category=None)


def for_budget(bundle: Bundle, budget: float) -> Bundle:
    """The bundle keeps its benign scores for this. Its measured rates no longer hold."""
    policies = {
        name: policy.model_copy(update={"thresholds": policy.thresholds_for(budget), "rates": {}})
        for name, policy in bundle.manifest.policies.items()
    }
    provenance = bundle.manifest.provenance.model_copy(update={"left_out_catch": {}})
    return bundle.with_manifest(budget=budget, policies=policies, provenance=provenance)
