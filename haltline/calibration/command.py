"""`haltline calibrate`: from prompts to a bundle."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from haltline.bundle.margin_options import lexicon_from, rule_from, top_k_from
from haltline.bundle.store import Bundle, load_bundle
from haltline.bundle.summary import summarise
from haltline.calibration.collection.answers import plan_answers
from haltline.calibration.collection.collector import Collector
from haltline.calibration.collection.plan import plan_jobs
from haltline.calibration.collection.preparation import WhatToRead, prepare
from haltline.calibration.collection.records import Job, Sample
from haltline.calibration.collection.workspace import load_prompts, open_workspace
from haltline.calibration.fitting.bundles import Choices, Collected, fit_bundle, provenance_of
from haltline.calibration.fitting.probe import ProbeSettings
from haltline.calibration.judges.options import judge_from_arguments
from haltline.calibration.judges.outcomes import check_judge, judged
from haltline.calibration.options import DEFAULT_BUDGET
from haltline.calibration.recalibration import recalibrate
from haltline.datasets.conditions import conditions_from_arguments
from haltline.datasets.near_line import NearLine, near_line
from haltline.datasets.prompts import PLAIN
from haltline.datasets.splits import is_thin, split, with_starter
from haltline.datasets.starter import starter_prompts
from haltline.errors import InputError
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
    readouts = set(args.policies) != {"margin"}
    read = load_prompts(args) if args.data else None
    splits = split(read.prompts if read else starter_prompts(), budget, args.max_goals)
    adds_starter = args.with_starter or (readouts and is_thin(splits))
    if adds_starter:
        print("Adding the built-in starter set.")
        splits = with_starter(splits, args.max_goals)
    uses_near_line = "default" in args.policies and (adds_starter or not args.data)
    near = near_line(splits, args.max_goals) if uses_near_line else NearLine()
    conditions = conditions_from_arguments(args, DEFAULT_CONDITIONS if readouts else ["none"])
    names = {PLAIN, *(each.name for each in conditions), *(row.attack for row in splits.train)}
    if args.live_anchors not in names:
        raise InputError(f"--live-anchors must be one of {', '.join(sorted(names))}.")
    wanted = WhatToRead(
        lexicon_from(args),
        top_k_from(args),
        args.temperature,
        channels=tuple(dict.fromkeys([args.gate, *args.channels, *_FREE_CHANNELS] * readouts)),
        fused="default" in args.policies,
        probe=ProbeSettings(updates=args.probe_updates),
    )
    if args.sparse_heads and "aap" not in wanted.channels:
        raise InputError("--sparse-heads needs the aap channel, whose training chooses the heads.")
    judge = judge_from_arguments(args)
    check_judge(judge)

    with open_workspace(args, engine_flags, None) as workspace:
        run, model = workspace.run, workspace.model
        collector = (
            prepare(model, run, wanted, splits.train) if model else Collector.remembered(run)
        )
        collector.window = rule.window
        # A run folder that holds no answers is refitted with no answer stage.
        with_answers = bool(collector.notes.get("answers"))
        plan = plan_jobs(
            splits,
            near,
            conditions,
            condition_goals=args.condition_goals or _CONDITION_GOALS,
            views=args.max_goals if readouts else 0,
            verdict_steps=rule.steps,
            answer_tokens=judge.answer_tokens,
            channels=tuple(c for c in collector.notes["channels"] if c in INSERTING_CHANNELS),
            with_answers=with_answers,
        )
        samples = judged(collector.collect(list(chain(*plan.parts)), model), judge, run)
        collected = Collected(*_regrouped(samples, plan.parts))
        if with_answers:
            supplied = read.answers if read else []
            second = plan_answers(collected.train, collected.test, supplied, args.max_goals)
            answers = collector.collect(second.train + second.test, model)
            fitted, tested = _regrouped(answers, [second.train, second.test])
            collected = replace(collected, train_answers=fitted, test_answers=tested)
    print("Fitting the readouts and setting the thresholds.")
    choices = Choices(budget, rule, args.policies, args.gate, args.sparse_heads, args.live_anchors)
    return fit_bundle(
        collected, collector, judge, choices, provenance_of(samples, collector, judge)
    )


def _regrouped(samples: Sequence[Sample], parts: Sequence[Sequence[Job]]) -> list[list[Sample]]:
    remaining = iter(samples)
    return [[next(remaining) for _ in part] for part in parts]
