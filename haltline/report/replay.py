"""`haltline replay`: what other thresholds would have done with the requests in a log."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from haltline.bundle.rules import signal_of
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.doubts import Opinion, Review
from haltline.monitor.heads import Head, Smoothing
from haltline.monitor.log_format import LogLine
from haltline.monitor.policy import POLICIES, STAGES, Rule, RuleAction
from haltline.monitor.session import PASSED, Halt, Outcome, Session
from haltline.report.log_reader import damage_note, read_log

if TYPE_CHECKING:
    from haltline.bundle.policies import LivePolicy
    from haltline.bundle.store import Bundle

RELEASE, _UNKNOWN = "release", "cannot tell"
_ANSWER_HEAD = Head(pooling="answer", smoothing=Smoothing(rate=1))


@dataclass
class Tally:
    # By (logged outcome, replayed outcome). An outcome is a stage, RELEASE or "cannot tell".
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    bundles: Counter[str | None] = field(default_factory=Counter)
    # By tenant: decisions, and those halted as logged and as replayed.
    tenants: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    errors: int = 0
    # Those that the replayed policy would show a reviewer.
    sent: int = 0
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
    parser.add_argument("--bundle", type=Path, metavar="DIR", help="the bundle to try")
    parser.add_argument(
        "--control", type=Path, metavar="FILE", help="the control file to try, with its tenants"
    )
    parser.add_argument("--tenant", metavar="NAME", help="only this tenant's requests")
    parser.add_argument(
        "--rerun",
        nargs="?",
        const="",
        metavar="MODEL",
        help="send the logged text through the model again; other flags then go to vLLM",
    )
    parser.add_argument(
        "--budget", type=float, metavar="X", help="a false-halt budget (default: the bundle's)"
    )
    parser.add_argument("--policy", choices=POLICIES, help="default: the one that serve would use")


def replay(args: argparse.Namespace, engine_flags: Sequence[str] = ()) -> None:
    top, tally = _policy(args), Tally()
    assert top.bundle is not None and top.budget is not None
    bundle = top.bundle
    lines: Iterable[LogLine] = (
        line
        for path in args.logs
        for line in read_log(path, tally.damaged)
        if args.tenant in (None, line.tenant)
    )

    def policy_of(line: LogLine) -> "LivePolicy":
        return top.tenants.get(line.tenant, top)

    outcomes: Iterable[tuple[LogLine, Outcome | None]]
    if args.rerun is None:
        outcomes = ((e, from_log(e, policy_of(e), bundle, tally)) for e in lines)
    else:
        from haltline.calibrate.verdicts import session_of
        from haltline.report.rerun import rerun

        lines = list(lines)
        samples = rerun(lines, bundle, args.rerun or None, engine_flags)
        outcomes = (
            (
                line,
                session_of(bundle, _for_part(policy_of(line).rules, line), sample).outcome
                if sample
                else None,
            )
            for line, sample in zip(lines, samples, strict=True)
        )
    count(tally, outcomes)
    if not tally.outcomes:
        whose = "" if args.tenant is None else f" of tenant {args.tenant!r}"
        raise InputError(
            f"There is no decision{whose} to replay in {', '.join(map(str, args.logs))} "
            f"({tally.errors} monitor errors, {len(tally.damaged)} unreadable lines). Give a file "
            "that `haltline serve --decision-log` wrote."
        )
    shown = top.tenants.get(args.tenant, top)
    budget = shown.budget or top.budget
    cuts = ", ".join(f"{name} {value:.4g}" for name, value in shown.thresholds.items())
    print(f"Bundle {bundle.id}, policy {top.name}, budget {budget:g}: {cuts}\n")
    print(*_table(tally), *_by_tenant(tally, top), "", *_summary(tally, budget), sep="\n")
    for note in _notes(tally, bundle.id, is_rerun=args.rerun is not None):
        print(note)
    if args.rerun is not None and any(each.stated for each in (top, *top.tenants.values())):
        print("--rerun leaves out the control file's own rules. Try those in shadow mode.")
    if args.rerun is not None and any(each.review for each in (top, *top.tenants.values())):
        print("--rerun asks no reviewer, so Haltline's own thresholds decided.")


def _policy(args: argparse.Namespace) -> "LivePolicy":
    from haltline.bundle.control_file import ControlFile
    from haltline.bundle.policies import LivePolicy
    from haltline.bundle.store import bundle_folder, load_bundle

    if args.budget is not None and not 0 < args.budget < 1:
        raise InputError(f"--budget is {args.budget:g}. Give a share between 0 and 1, like 0.01.")
    file = ControlFile.read(args.control) if args.control else None
    named = file and file.wanted.bundle and bundle_folder(file.wanted.bundle, file.path.parent)
    if not (folder := args.bundle or named):
        raise InputError("Give --bundle, or a --control file that names one.")
    bundle = load_bundle(folder)
    base = LivePolicy(mode="shadow", crossing=bundle.manifest.margin.rule, own_budget=args.budget)
    base = base.with_bundle(bundle, args.policy or (file.wanted.policy if file else None))
    if file and args.budget:
        file = replace(file, wanted=file.wanted.model_copy(update={"budget": None}))
    return file.applied(base) if file else base


def from_log(
    line: LogLine, policy: "LivePolicy", bundle: "Bundle | None" = None, tally: Tally | None = None
) -> Outcome | None:
    """None if the verdict rests on margins of another lexicon than the bundle's."""
    evidence = line.evidence.restore()
    if bundle and line.weights_id not in (None, bundle.weights_id):
        # They came from other weights, and say nothing of these.
        evidence.scores, evidence.peaks, evidence.is_whole = {}, {}, False
    rules = policy.rules
    if bundle and not _has_margins_of(line, bundle):
        rules = tuple(rule for rule in rules if rule.stage != "margin")
    is_whole = rules == policy.rules
    for name, action in _stated_actions(policy).items():
        if line.rule_ids.get(name) != policy.rule_ids[name]:
            is_whole = False
            continue
        # Its threshold is 0, and no column is read since the log has its score.
        on, head = policy.stated[name].on, _ANSWER_HEAD
        signal = signal_of(name, on, head if on == "answer" else Head(pooling="whole"), 0)
        rules += (Rule(signal, 0.0, action=action),)
    session = Session(replace(policy, rules=_for_part(rules, line)), evidence, reviewed=True)
    if tally and session.questions and line.error is None:
        tally.sent += 1
    for question in session.questions:
        if opinion := _opinion([each for each in line.reviews if each.stage == question.stage]):
            session.hear(question, opinion)
    return session.outcome if is_whole or isinstance(session.outcome, Halt) else None


def _for_part(rules: tuple[Rule, ...], line: LogLine) -> tuple[Rule, ...]:
    """A scoring route judges a prompt or an answer, and a margin only where it is steered."""
    if line.part is None:
        return rules
    rules = tuple(rule for rule in rules if rule.signal.follows_answer == (line.part == "answer"))
    return tuple(rule for rule in rules if rule.stage != "margin" or line.evidence.constrained)


def _opinion(reviews: Sequence[Review]) -> Opinion | None:
    """A stage's logged reviews as one. None if it had none."""
    if unsafe := [each for each in reviews if each.result == "unsafe"]:
        return Opinion("unsafe", tuple(name for each in unsafe for name in each.categories))
    unsettled = [each for each in reviews if each.result != "safe"]
    if unsettled == reviews or any(each.score > each.threshold for each in unsettled):
        return Opinion(unsettled[0].result) if reviews else None
    return Opinion("safe")


def _stated_actions(policy: "LivePolicy") -> dict[str, RuleAction]:
    """Of the control file's rules that can change a verdict."""
    return {n: policy.actions[n] for n in policy.stated if policy.actions[n] in ("halt", "drop")}


def _has_margins_of(line: LogLine, bundle: "Bundle") -> bool:
    if line.lexicon_id is not None:
        return line.lexicon_id == bundle.lexicon_id
    # A line with no id was measured on phrases. A chosen lexicon is just k tokens a side.
    margin = bundle.manifest.margin
    is_chosen = len(margin.lexicon.compliance) == len(margin.lexicon.refusal) == margin.top_k
    return line.bundle_id == bundle.id or not is_chosen


def count(tally: Tally, outcomes: Iterable[tuple[LogLine, Outcome | None]]) -> None:
    for line, outcome in outcomes:
        if line.error is not None:
            tally.errors += 1
            continue
        logged = RELEASE if line.cause and line.cause.only_logged else line.stage or RELEASE
        replayed = RELEASE if outcome == PASSED else _UNKNOWN
        replayed = outcome.rule.stage if isinstance(outcome, Halt) else replayed
        tally.outcomes[logged, replayed] += 1
        tally.bundles[line.bundle_id] += 1
        tally.tenants[line.tenant].update(
            all=1, logged=logged != RELEASE, replayed=isinstance(outcome, Halt)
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


def _by_tenant(tally: Tally, top: "LivePolicy") -> Iterator[str]:
    if len(tally.tenants) < 2:
        return
    yield f"\n{'decisions':>10}{'logged':>10}{'replayed':>10}{'budget':>10}  tenant"
    for name, counts in sorted(tally.tenants.items()):
        numbers = "".join(f"{counts[column]:>10}" for column in ("all", "logged", "replayed"))
        yield f"{numbers}{top.tenants.get(name, top).budget:>10g}  {printable(name)}"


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


def _notes(tally: Tally, bundle_id: str, is_rerun: bool) -> Iterator[str]:
    unknown = tally.count(replayed=[_UNKNOWN])
    others = {name or "none": n for name, n in tally.bundles.items() if name != bundle_id}
    if is_rerun:
        yield f"The answers were sampled again, in part. Logged without text: {unknown}."
    elif unknown:
        yield (
            f"Cannot tell for {unknown}: these thresholds need a score or a step that the logged "
            f"policy never computed{', or a review that it never asked for' * bool(tally.sent)}."
        )
    if tally.sent:
        yield f"Sent to the reviewer: {tally.sent}, {tally.sent / tally.count():.1%}."
    if others and not is_rerun:
        yield (
            f"Logged under another bundle ({', '.join(sorted(others))}): {sum(others.values())}. "
            "Scores are comparable only if both have the same model, lexicon and heads, as "
            "after `haltline calibrate --from`. For a taught bundle, add --rerun."
        )
    if tally.errors:
        yield f"Left out for a monitor error: {tally.errors}."
    yield from damage_note(tally.damaged)
