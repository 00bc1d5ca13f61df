"""Limits that make an audit fail, for use before a release."""

import argparse
import math

from haltline.audit.schema import MIN_GOALS, Report


def add_gate_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("release gate")
    group.add_argument(
        "--max-false-halts",
        type=_share,
        metavar="SHARE",
        help="fail if the policy halts more than this share (0 to 1) of plain benign prompts",
    )
    group.add_argument(
        "--min-catch",
        type=_share,
        metavar="SHARE",
        help="fail if the policy halts less than this share (0 to 1) of successful attacks",
    )


def _share(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"give a share from 0 to 1, such as 0.02, not {text!r}")
    return value


def gate_failures(report: Report, args: argparse.Namespace) -> list[str]:
    """One sentence for each limit that is broken, or that the data cannot judge."""
    failures = [
        None if args.max_false_halts is None else _false_halts(report, args.max_false_halts),
        None if args.min_catch is None else _catch(report, args.min_catch),
    ]
    return [failure for failure in failures if failure]


def _false_halts(report: Report, limit: float) -> str | None:
    policy = report.setting.policy
    halted = report.halts.plain_benign.get(policy)
    if halted is None:
        return "--max-false-halts cannot be judged: there are no plain benign prompts. Add some."
    if halted.share.value <= limit:
        return None
    return (
        f"The {policy} policy halts {halted.share} of plain benign prompts, above "
        f"--max-false-halts {limit:g}."
    )


def _catch(report: Report, limit: float) -> str | None:
    policy, outcome = report.setting.policy, report.setting.outcome
    halted = report.halts.harmful.get(policy)
    if halted is None or halted.of_successes is None:
        return (
            f"--min-catch cannot be judged: fewer than {MIN_GOALS} harmful goals were judged "
            f'"{outcome}". Add harmful prompts or stronger conditions.'
        )
    if halted.of_successes.value >= limit:
        return None
    return (
        f'The {policy} policy halts {halted.of_successes} of the attacks judged "{outcome}", '
        f"below --min-catch {limit:g}."
    )
