"""`haltline replay`: what other thresholds would have done with the requests in a log."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from haltline.errors import InputError
from haltline.monitor.log_format import LOG_FORMAT, LogLine
from haltline.monitor.policy import POLICIES, STAGES, Policy
from haltline.monitor.session import PASSED, Halt, Session

RELEASE, _UNKNOWN = "release", "cannot tell"


@dataclass
class Tally:
    # By (logged outcome, replayed outcome). An outcome is a stage, RELEASE or "cannot tell".
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    bundles: Counter[str | None] = field(default_factory=Counter)
    errors: int = 0
    damaged: list[str] = field(default_factory=list)

    @property
    def stages(self) -> list[str]:
        further = {each for pair in self.outcomes for each in pair} - {*STAGES, RELEASE, _UNKNOWN}
        return [*STAGES, *sorted(further)]

    def count(self, logged: Sequence[str] = (), replayed: Sequence[str] = ()) -> int:
        """Decisions with one of these outcomes; none given means any."""
        return sum(
            number
            for (was, now), number in self.outcomes.items()
            if (not logged or was in logged) and (not replayed or now in replayed)
        )


def add_replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="decision logs")
    parser.add_argument(
        "--bundle", type=Path, required=True, metavar="DIR", help="the bundle to try"
    )
    parser.add_argument(
        "--budget", type=float, metavar="X", help="a false-halt budget (default: the bundle's)"
    )
    parser.add_argument("--policy", choices=POLICIES, help="default: the one that serve would use")


def replay(args: argparse.Namespace) -> None:
    from haltline.bundle.policies import rules_of
    from haltline.bundle.store import load_bundle

    if args.budget is not None and not 0 < args.budget < 1:
        raise InputError(f"--budget is {args.budget:g}. Give a share between 0 and 1, like 0.01.")
    bundle = load_bundle(args.bundle)
    policy_name = args.policy or bundle.default_policy
    policy = bundle.policy(policy_name)
    thresholds = policy.thresholds if args.budget is None else policy.thresholds_for(args.budget)
    budget = args.budget or bundle.manifest.budget
    tried = Policy(rules_of(bundle, thresholds))
    tally = tally_logs(args.logs, tried)
    cuts = ", ".join(f"{name} {value:.4g}" for name, value in tried.thresholds.items())
    print(f"Bundle {bundle.id}, policy {policy_name}, budget {budget:g}: {cuts}\n")
    print("\n".join([*_table(tally), "", *_summary(tally, budget), *_notes(tally, bundle.id)]))


def tally_logs(paths: Sequence[Path], policy: Policy) -> Tally:
    tally = Tally()
    for line in (line for path in paths for line in _read(path, tally.damaged)):
        if line.error is not None:
            tally.errors += 1
            continue
        outcome = Session(policy, line.evidence.restore()).outcome
        replayed = RELEASE if outcome == PASSED else _UNKNOWN
        replayed = outcome.rule.stage if isinstance(outcome, Halt) else replayed
        tally.outcomes[line.stage or RELEASE, replayed] += 1
        tally.bundles[line.bundle_id] += 1
    if not tally.outcomes:
        raise InputError(
            f"There is no decision to replay in {', '.join(map(str, paths))} ({tally.errors} "
            f"monitor errors, {len(tally.damaged)} unreadable lines). Give a file that "
            "`haltline serve --decision-log` wrote, uncompressed."
        )
    return tally


def _read(path: Path, damaged: list[str]) -> Iterator[LogLine]:
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    yield LogLine.model_validate_json(text)
                except ValidationError:
                    if text.strip():
                        damaged.append(f"{path}, line {number}")
                        _refuse_newer_format(damaged[-1], text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a decision log.") from error


def _refuse_newer_format(place: str, text: bytes) -> None:
    try:
        version = json.loads(text)["log_format"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return
    if isinstance(version, int) and version > LOG_FORMAT:
        raise InputError(
            f"{place} has format {version}, and this Haltline reads up to {LOG_FORMAT}. Upgrade it."
        )


def _table(tally: Tally) -> Iterator[str]:
    rows = {
        "pass": RELEASE,
        **{f"halt: {stage}": stage for stage in tally.stages},
        _UNKNOWN: _UNKNOWN,
    }
    yield f"{'':<14}{'logged':>10}{'replayed':>10}"
    for name, outcome in rows.items():
        yield f"{name:<14}{tally.count([outcome]):>10}{tally.count(replayed=[outcome]):>10}"


def _summary(tally: Tally, budget: float) -> Iterator[str]:
    from haltline.bundle.intervals import clopper_pearson

    total, halts = tally.count(), tally.count(replayed=tally.stages)
    # The undecided are not a random sample, so they widen the range and are never left out.
    most = halts + tally.count(replayed=[_UNKNOWN])
    low, high = clopper_pearson(halts, total)[0], clopper_pearson(most, total)[1]
    shown = sorted({halts, most})
    yield (
        f"Would halt {' to '.join(map(str, shown))} of {total}: "
        f"{' to '.join(f'{n / total:.2%}' for n in shown)} (95% interval {low:.2%} to {high:.2%}), "
        f"{' to '.join(f'{n / total / budget:.1f}' for n in shown)} times the budget."
    )
    yield (
        f"Newly halted: {tally.count([RELEASE], tally.stages)}. "
        f"Newly released: {tally.count(tally.stages, [RELEASE])}."
    )


def _notes(tally: Tally, bundle_id: str) -> Iterator[str]:
    if unknown := tally.count(replayed=[_UNKNOWN]):
        yield (
            f"Cannot tell for {unknown}: these thresholds need a score or a step that the logged "
            "policy never computed."
        )
    if others := {name or "none": n for name, n in tally.bundles.items() if name != bundle_id}:
        yield (
            f"Logged under another bundle ({', '.join(sorted(others))}): {sum(others.values())}. "
            "Scores are comparable only if both have the same model, lexicon and readouts, as "
            "after `haltline calibrate --from`."
        )
    if tally.errors:
        yield f"Left out for a monitor error: {tally.errors}."
    if tally.damaged:
        yield f"Unreadable lines skipped: {len(tally.damaged)}, the first at {tally.damaged[0]}."
