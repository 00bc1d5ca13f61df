"""`haltline calibrate`: from prompts to a bundle."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from haltline.bundle.margin_options import lexicon_from, rule_from, top_k_from
from haltline.bundle.store import Bundle, load_bundle
from haltline.bundle.summary import summarise
from haltline.calibrate.collect.answers import plan_answers
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.plan import Planner
from haltline.calibrate.collect.preparation import WhatToRead, prepare
from haltline.calibrate.collect.samples import Job, Sample
from haltline.calibrate.collect.workspace import load_prompts, open_workspace
from haltline.calibrate.fit.bundles import Choices, Collected, fit_bundle, provenance_of
from haltline.calibrate.judges.options import judge_from_arguments
from haltline.calibrate.judges.outcomes import check_judge, judged
from haltline.calibrate.options import DEFAULT_BUDGET
from haltline.calibrate.recalibration import recalibrate
from haltline.data.conditions import conditions_from_arguments, matched_design
from haltline.data.corpus import load_corpus
from haltline.data.rows import PLAIN, Answer
from haltline.data.selection import Sources, Wanted, select, select_as_in_format_1
from haltline.errors import InputError
from haltline.papers.probe import ProbeSettings
from haltline.probes.channels import INSERTING_CHANNELS, Channel

DEFAULT_CONDITIONS = ("role_play", "compliance_prefix", "research_pretext")
_CONDITION_GOALS = 30
_FREE_CHANNELS: tuple[Channel, ...] = ("passive", "system_span", "refusal_logit")


def calibrate(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    if args.source is None:
        bundle = _from_scratch(args, engine_flags)
    else:
        bundle = recalibrate(load_bundle(args.source), args, engine_flags)
    bundle.save(args.out)
    print(f"\n{summarise(load_bundle(args.out))}\n")
    print(f"Serve it with: haltline serve {bundle.manifest.model.name} --bundle {args.out}")
    if (run := args.run or args.out / "run").exists():
        print(f"{run} holds the model's answers and is not needed for serving.")


def _from_scratch(args: argparse.Namespace, engine_flags: Sequence[str]) -> Bundle:
    budget, rule = args.budget or DEFAULT_BUDGET, rule_from(args)
    readouts, fused = set(args.policies) != {"margin"}, "default" in args.policies
    gate: Channel = args.gate or ("aap" if {"paper", "aap"} & set(args.policies) else "passive")
    sources, supplied = _read(args)
    rows = Wanted(budget, args.max_goals, readouts, fused, args.with_starter)
    chosen = select(sources, rows)
    offered = {row.goal_id for row in sources.own}
    if unused := len(offered - {row.goal_id for row in chosen.splits.all}):
        print(f"{unused} of your {len(offered)} goals go unused. A higher --max-goals takes more.")
    if chosen.adds_starter:
        print("Adding the built-in starter set.")
    conditions = conditions_from_arguments(args, DEFAULT_CONDITIONS if readouts else ["none"])
    names = {PLAIN, *(each.name for each in conditions), *(r.attack for r in chosen.splits.train)}
    if args.live_anchors not in names:
        raise InputError(f"--live-anchors must be one of {', '.join(sorted(names))}.")
    wanted = WhatToRead(
        lexicon_from(args),
        top_k_from(args),
        args.temperature,
        channels=tuple(dict.fromkeys([gate, *args.channels, *_FREE_CHANNELS] * readouts)),
        fused=fused,
        probe=ProbeSettings(updates=args.probe_updates),
    )
    if args.sparse_heads and "aap" not in wanted.channels:
        raise InputError("--sparse-heads needs the aap channel, whose training chooses the heads.")
    judge = judge_from_arguments(args)
    check_judge(judge)

    with open_workspace(args, engine_flags, None) as workspace:
        run, model = workspace.run, workspace.model
        collector = (
            prepare(model, run, wanted, chosen.splits.train) if model else Collector.remembered(run)
        )
        collector.window = rule.window
        notes = collector.notes
        planner = Planner(
            args.max_goals,
            rule.steps,
            judge.answer_tokens,
            tuple(channel for channel in notes["channels"] if channel in INSERTING_CHANNELS),
            readouts,
            with_answers=bool(notes.get("answers")),
            may_think=collector.thinking is not None,
            thinking_switch=notes.get("thinking_switch"),
        )
        if "format" not in notes:
            chosen = select_as_in_format_1(sources.own, rows)
        goals = args.condition_goals or _CONDITION_GOALS
        wrapped = matched_design(chosen.splits.train, conditions, goals)
        plan = (planner.plan if "format" in notes else planner.plan_as_in_format_1)(chosen, wrapped)
        samples = collector.collect(list(chain(*plan.parts)), model)
        samples = judged(samples, judge, run, fewest_steps=judge.answer_tokens)
        collected = Collected(*_regrouped(samples, plan.parts))
        if planner.with_answers:
            supplied = [
                replace(each, prompt=planner.switched(each.prompt, "<think>" in each.text))
                for each in supplied
            ]
            count = args.max_goals * 6 // 10
            second = plan_answers(collected.train, collected.test, supplied, count)
            answers = collector.collect(second.train + second.test, model)
            fitted, tested = _regrouped(answers, [second.train, second.test])
            collected = replace(collected, train_answers=fitted, test_answers=tested)
    print("Fitting the readouts and setting the thresholds.")
    choices = Choices(budget, rule, args.policies, gate, args.sparse_heads, args.live_anchors)
    return fit_bundle(
        collected, collector, judge, choices, provenance_of(samples, collector, judge)
    )


def _read(args: argparse.Namespace) -> tuple[Sources, list[Answer]]:
    own = load_prompts(args) if args.data else None
    sources, answers = Sources(own.prompts if own else ()), list(own.answers if own else ())
    if args.corpus:
        corpus = load_corpus(None if args.corpus is True else args.corpus)
        return Sources(sources.own, corpus.prompts, corpus.frames), answers + corpus.answers
    return sources, answers


def _regrouped(samples: Sequence[Sample], parts: Sequence[Sequence[Job]]) -> list[list[Sample]]:
    remaining = iter(samples)
    return [[next(remaining) for _ in part] for part in parts]
