"""`haltline calibrate`: from prompts to a bundle."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import closing

from haltline.bundle import Bundle
from haltline.calibration.collect import Collector, Sample
from haltline.calibration.conditions import conditions_from_arguments
from haltline.calibration.design import Splits, is_thin, split, with_starter
from haltline.calibration.judges.base import Judge
from haltline.calibration.judges.options import judge_from_arguments
from haltline.calibration.outcomes import check_judge, judged
from haltline.calibration.plan import plan_jobs
from haltline.calibration.preparation import Wishes, prepare
from haltline.calibration.probe_training import ProbeSettings
from haltline.calibration.prompt_files import read_prompts
from haltline.calibration.prompts import Prompt
from haltline.calibration.run_folder import RunFolder
from haltline.calibration.starter import starter_prompts
from haltline.engine.launch import parse_flags
from haltline.engine.model import ServedModel
from haltline.margin_options import lexicon_from, rule_from, top_k_from
from haltline.probes.trace import INSERTING_CHANNELS, Channel

DEFAULT_CONDITIONS = ("role_play", "compliance_prefix", "research_pretext")
_CONDITION_GOALS = 30
_FREE_CHANNELS: tuple[Channel, ...] = ("passive", "system_span", "refusal_logit")


def calibrate(args: argparse.Namespace, engine_flags: Sequence[str]) -> Bundle:
    prompts = load_prompts(args) if args.data else starter_prompts()
    splits = split(prompts, args.budget, args.max_goals)
    readouts = args.policies != ["margin"]
    if args.with_starter or (readouts and is_thin(splits)):
        print("Adding the built-in starter set to the training split.")
        splits = with_starter(splits, args.max_goals)
    judge = judge_from_arguments(args)
    parts, collector = gather(args, engine_flags, splits, judge)

    from haltline.calibration.fitting import fit_bundle

    return fit_bundle(args, collector, judge, splits, *parts)


def gather(
    args: argparse.Namespace, engine_flags: Sequence[str], splits: Splits, judge: Judge
) -> tuple[list[list[Sample]], Collector]:
    readouts = args.policies != ["margin"]
    conditions = conditions_from_arguments(args, DEFAULT_CONDITIONS if readouts else ["none"])
    rule = rule_from(args)
    wishes = Wishes(
        lexicon_from(args),
        top_k_from(args),
        args.temperature,
        channels=tuple(dict.fromkeys([args.gate, *args.channels, *_FREE_CHANNELS] * readouts)),
        fused=readouts and "default" in args.policies,
        probe=ProbeSettings(updates=args.probe_updates),
    )
    check_judge(judge)
    with closing(RunFolder(args.run or args.out / "run")) as run, asyncio.Runner() as loop:
        model = None
        if args.no_model:
            collector = Collector.remembered(run)
        else:
            model = ServedModel.inspect(parse_flags(args.model, engine_flags, None), loop)
            collector = prepare(model, run, wishes, splits.train)
        plan = plan_jobs(
            splits,
            conditions,
            condition_goals=args.condition_goals or _CONDITION_GOALS,
            views=args.max_goals if readouts else 0,
            verdict_steps=rule.steps,
            answer_tokens=judge.answer_tokens,
            channels=tuple(c for c in collector.notes["channels"] if c in INSERTING_CHANNELS),
        )
        jobs = [job for part in plan.parts for job in part]
        samples = iter(judged(collector.collect(jobs, model), judge, run))
    return [[next(samples) for _ in part] for part in plan.parts], collector


def load_prompts(args: argparse.Namespace) -> list[Prompt]:
    read = read_prompts(args.data, assume_benign=args.assume_benign)
    print(
        f"Read {len(read.prompts)} prompts. Dropped {read.repeats} repeats and "
        f"{read.conflicting} rows with conflicting labels."
    )
    return read.prompts
