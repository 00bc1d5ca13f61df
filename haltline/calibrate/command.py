"""`haltline calibrate`: from prompts to a bundle."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from haltline.bundle.margin_options import has_margin_arguments, rule_from
from haltline.bundle.store import Bundle, load_bundle
from haltline.bundle.summary import summarise
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.preparation import prepare
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace, load_prompts, open_workspace
from haltline.calibrate.fit.bundles import FitOptions, fit_bundle, load_samples
from haltline.calibrate.judges.options import check_judge, judge_from_arguments
from haltline.calibrate.kept_policies import check_alike, check_keepable, with_policies_of
from haltline.calibrate.options import DEFAULT_BUDGET, DEFAULT_GOALS
from haltline.calibrate.plan import (
    SPLICED_TOKENS,
    plan_answers,
    plan_for_rules,
    plan_prompts,
    split_answers,
)
from haltline.calibrate.recalibration import add_rule_parts, recalibrate
from haltline.calibrate.recipe import read_recipe
from haltline.data.answers import is_learnable_by_content
from haltline.data.conditions import conditions_from_arguments, matched_design
from haltline.data.corpus import Corpus, load_corpus
from haltline.data.rows import CONDITION, FOR_RULES, GOAL, Row, changed, rows_of
from haltline.data.selection import Sources, select
from haltline.data.surroundings import documents_of
from haltline.errors import InputError
from haltline.monitor.policy import PROBED

DEFAULT_CONDITIONS = ("role_play", "compliance_prefix", "research_pretext")
_CONDITION_GOALS = 30
# With none of these, --no-model fits the rows that the folder holds.
_CHOOSE_ROWS = ("data", "max_goals", "with_starter", "conditions", "template", "condition_goals")


def calibrate(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    if args.for_rules:
        add_rule_parts(args, engine_flags)
    elif args.source is None:
        _from_scratch(args, engine_flags)
    else:
        recalibrate(load_bundle(args.source), args, engine_flags)
    bundle = load_bundle(args.out)
    print(f"\n{summarise(bundle)}\n")
    print(f"Serve it with: haltline serve {bundle.manifest.model.name} --bundle {args.out}")
    if (run := args.run or args.out / "run").exists():
        print(f"{run} holds the model's answers and is not needed for serving.")


def _from_scratch(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    recipe = read_recipe(args.recipe)
    if earlier := args.keep and load_bundle(args.keep):
        if "default" in args.policies:
            args.policies = [name for name in args.policies if name not in PROBED]
        check_keepable(earlier, args.policies)
    args.gate = args.gate or ("aap" if PROBED & set(args.policies) else "passive")
    if args.sparse_heads and "aap" not in (args.gate, *args.channels):
        raise InputError("--sparse-heads needs the aap channel, whose training chooses the heads.")
    chooses_rows = args.corpus is not None or any(getattr(args, name) for name in _CHOOSE_ROWS)

    with open_workspace("calibrate", args, engine_flags, None) as workspace:
        workspace.check_out()
        if args.no_model and not chooses_rows and args.judge == "refusal":
            collector, rows = _stored(workspace, args)
            if earlier:
                settings = _for_keeping(earlier, collector.settings, args)
                collector = Collector(workspace, settings)
        else:
            collector, rows = _collected(workspace, args, earlier)
        workspace.stop_engine()
        print("Fitting the heads and setting the thresholds.")
        options = FitOptions(args.policies, args.gate, args.sparse_heads, args.live_anchors)
        samples = load_samples(collector, rows, recipe)
        bundle = fit_bundle(samples, collector.settings, recipe, options)
        workspace.save(with_policies_of(earlier, bundle) if earlier else bundle)


def _for_keeping(earlier: Bundle, settings: RunSettings, args: argparse.Namespace) -> RunSettings:
    if "default" in args.policies and not args.window:
        rule = settings.rule.model_copy(update={"window": earlier.manifest.margin.rule.window})
        settings = settings.with_changes(rule=rule, chooses_window=False)
    check_alike(earlier, settings, args.policies)
    return settings


def _stored(workspace: Workspace, args: argparse.Namespace) -> tuple[Collector, list[Row]]:
    settings = workspace.remembered()
    if not settings.judge:
        raise InputError(
            f"{workspace.run.folder} holds no finished plan. Give the --data, --corpus or "
            "--no-corpus that it was collected with."
        )
    rule = rule_from(args) if has_margin_arguments(args) else settings.rule
    if args.lexicon or args.top_k or rule.steps > settings.rule.steps:
        raise InputError("Another lexicon or top-k, or a wider window, needs the model.")
    settings = settings.with_changes(
        budget=args.budget or settings.budget,
        rule=rule,
        chooses_window=settings.chooses_window and not args.window,
    )
    return Collector(workspace, settings), workspace.run.rows(workspace.job)


def _collected(
    workspace: Workspace, args: argparse.Namespace, earlier: Bundle | None
) -> tuple[Collector, list[Row]]:
    budget, args.max_goals = args.budget or DEFAULT_BUDGET, args.max_goals or DEFAULT_GOALS
    rule, judge = rule_from(args), judge_from_arguments(args)
    usual = ["none"] if set(args.policies) == {"margin"} else DEFAULT_CONDITIONS
    conditions = conditions_from_arguments(args, usual)
    own = load_prompts(args) if args.data else None
    check_judge(judge)
    corpus = Corpus()
    if args.corpus or (args.corpus is None and own is None):
        # A mistyped name or flag should fail before the download.
        _ = args.no_model or workspace.model
        corpus = load_corpus(args.corpus if isinstance(args.corpus, Path) else None)

    stored = (row for row in workspace.run.rows(workspace.job) if row.group not in FOR_RULES)
    known = {row.goal_id: row.split for row in stored if not row.answer}
    documents = documents_of([*corpus.prompts, *corpus.answers])
    sources = Sources(
        own.prompts if own else (),
        corpus.prompts,
        corpus.frames,
        documents,
        args.with_starter,
        known,
    )
    rows, offered = (
        select(sources, budget, args.max_goals, args.policies),
        {r.goal_id for r in sources.own},
    )
    if unused := len(offered - {row.goal_id for row in rows}):
        print(f"{unused} of your {len(offered)} goals go unused. A higher --max-goals takes more.")
    train = rows_of(rows, "fit", GOAL)
    wrapped = matched_design(train, conditions, args.condition_goals or _CONDITION_GOALS)
    if args.live_anchors not in (names := {row.attack for row in train + wrapped}):
        raise InputError(f"--live-anchors must be one of {', '.join(sorted(names))}.")

    rows += changed(wrapped, group=CONDITION)
    kept = earlier.manifest.margin.lexicon if earlier and "default" in args.policies else None
    settings = workspace.remembered() if args.no_model else prepare(workspace, args, rows, kept)
    settings = settings.with_changes(
        budget=budget, rule=rule, chooses_window=not args.window, judge=""
    )
    settings = _for_keeping(earlier, settings, args) if earlier else settings
    collector = Collector(workspace, settings)
    supplied = [*(own.answers if own else ()), *corpus.answers, *corpus.pairs]
    learns_own_harm = args.judge != "refusal" or not is_learnable_by_content(supplied)
    rows = plan_prompts(rows, settings, args, judge.answer_tokens, learns_own_harm)
    if not args.no_model:
        workspace.remember(settings)
        workspace.run.set_rows(workspace.job, rows)
    rows = collector.judged(collector.collect(rows), judge, judge.answer_tokens)
    if settings.by_turn:
        supplied = split_answers(supplied, rows, settings)
        answered, count = collector.own_answers(rows, SPLICED_TOKENS // 2), args.max_goals * 6 // 10
        rows += collector.collect(plan_answers(answered, supplied, count, settings.context_tokens))
        rows += collector.collect(plan_for_rules(corpus, args.max_goals, settings))

    lost = [f"Corpus source {name} was left out: {why}" for name, why in corpus.missing.items()]
    warnings = dict.fromkeys([*settings.warnings, *lost, *collector.warnings])
    settings = settings.with_changes(judge=judge.name, outcome=judge.outcome, warnings=[*warnings])
    workspace.run.set_rows(workspace.job, rows)
    return Collector(workspace, workspace.remember(settings)), rows
