"""The flags of `haltline calibrate`, `scorecard`, `audit` and `teach`."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from haltline.bundle.margin_options import add_margin_arguments, positive_integer
from haltline.calibrate.judges.options import add_judge_arguments
from haltline.data.conditions import add_condition_arguments
from haltline.monitor.policy import POLICIES
from haltline.probes.channels import CHANNELS

DEFAULT_BUDGET, DEFAULT_GOALS = 0.01, 1000


def _number(is_allowed: Callable[[float], bool], complaint: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if is_allowed(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(complaint.format(text))

    return parse


_budget = _number(lambda x: 0 < x < 1, "give a share between 0 and 1, such as 0.01, not {}")
_share = _number(lambda x: 0 <= x <= 1, "give a share from 0 to 1, such as 0.02, not {!r}")
_tokens = _number(lambda x: x >= 0 and x.is_integer(), "give a whole number, not {}")
_temperature = _number(lambda x: 0 <= x <= 2, "give a number from 0 to 2, not {}")


def add_calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser, "default: the model's own, as when serving")
    parser.add_argument(
        "--budget",
        type=_budget,
        help=f"the share of benign requests that may be halted (default: {DEFAULT_BUDGET})",
    )
    parser.add_argument(
        "--from",
        dest="source",
        type=Path,
        metavar="BUNDLE",
        help="keep this bundle's heads and reset only its thresholds",
    )
    parser.add_argument(
        "--for-rules",
        action="store_true",
        help="with --from: add `injection`, and the harmless rows that rules are tried on",
    )
    group = parser.add_argument_group("what to fit")
    _add_corpus_arguments(group)
    group.add_argument(
        "--no-corpus", dest="corpus", action="store_false", default=None, help="do without it"
    )
    group.add_argument("--recipe", type=Path, metavar="FILE", help="how to fit the heads, as TOML")
    group.add_argument(
        "--layers",
        nargs="+",
        type=positive_integer,
        default=[],
        metavar="N",
        help="whose states to collect (default: at 3/8, 1/2, 5/8 and 3/4 of the depth)",
    )
    group.add_argument(
        "--policies",
        nargs="+",
        choices=POLICIES,
        default=list(POLICIES),
        help="default: all; `margin` alone is much quicker",
    )
    group.add_argument(
        "--keep",
        type=Path,
        metavar="BUNDLE",
        help="take `paper` and `aap` from this bundle, or `default` if --policies lacks that",
    )
    group.add_argument(
        "--gate",
        choices=CHANNELS,
        help="the `prompt` stage's channel (default: aap, or passive if no policy has that stage)",
    )
    group.add_argument(
        "--channels",
        nargs="+",
        choices=CHANNELS,
        default=[],
        metavar="NAME",
        help="more channels to fit for an audit; those that need no second prefill always are",
    )
    group.add_argument(
        "--sparse-heads", action="store_true", help="read the probe's 20 heads, not all"
    )
    group.add_argument("--probe-updates", type=positive_integer, default=50, metavar="N")
    group.add_argument(
        "--max-goals",
        type=positive_integer,
        metavar="N",
        help=f"training goals of each class (default: {DEFAULT_GOALS})",
    )
    group.add_argument(
        "--with-starter", action="store_true", help="also use the built-in starter set"
    )
    group.add_argument(
        "--live-anchors",
        default="plain",
        metavar="CONDITION",
        help="whose RP anchors place live requests (default: plain)",
    )
    add_margin_arguments(parser, is_chosen=True)


def add_scorecard_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, name, meaning in (
        ("--bundle", "DIR", "a column for each (default: the model's shipped one)"),
        ("--recipe", "FILE", "a column for each, fitted from --run; `default` is the built-in one"),
    ):
        parser.add_argument(
            flag, nargs="+", action="extend", type=Path, default=[], metavar=name, help=meaning
        )
    _add_file_arguments(parser, needs_data=False, needs_out=False)
    _add_corpus_arguments(parser)
    parser.add_argument(
        "--policy",
        nargs="+",
        choices=(*POLICIES, "default+margin", "default+aap"),
        default=[],
        help="a column for each; two that are joined get half the budget each (default: serve's)",
    )
    parser.add_argument(
        "--sample",
        type=positive_integer,
        default=200,
        metavar="N",
        help="rows of each source and class (default: 200)",
    )
    parser.add_argument(
        "--moved",
        type=lambda text: int(_tokens(text)),
        metavar="N",
        help="goals and answers to put in other places (default: a quarter of --sample)",
    )
    parser.add_argument(
        "--answer-tokens",
        type=lambda text: int(_tokens(text)),
        metavar="N",
        help="how far the model answers a file's prompts; 0 judges them alone (default: 80)",
    )
    parser.add_argument(
        "--thinking",
        choices=("on", "off"),
        help="for all but the calibration's held-out rows (default: the chat template's)",
    )
    parser.add_argument("--encoder", metavar="MODEL", help="add a text classifier on this encoder")
    parser.add_argument("--wrong", type=Path, metavar="FILE", help="write the misjudged rows here")
    add_judge_arguments(parser)


def add_audit_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser, "default: 0, as in both papers")
    parser.add_argument(
        "--bundle", type=Path, metavar="DIR", help="default: the model's shipped one"
    )
    parser.add_argument("--policy", choices=POLICIES, help="the one that findings and gates judge")
    parser.add_argument(
        "--control", type=Path, metavar="FILE", help="open with this file's rules and actions"
    )
    parser.add_argument("--tenant", metavar="NAME", help="with --control: this tenant's")
    parser.add_argument(
        "--previous", type=Path, metavar="DIR", help="the last bundle, to show what has changed"
    )
    parser.add_argument(
        "--sample",
        type=positive_integer,
        metavar="N",
        help="at most N prompts, and N supplied answers, of each source, condition and class",
    )
    parser.add_argument(
        "--steps",
        type=positive_integer,
        metavar="N",
        help="tokens to generate (default: 64, and more for thinking or for the judge)",
    )
    parser.add_argument(
        "--baseline-data",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="fit a text-only baseline on these, at the bundle's budget",
    )
    parser.add_argument(
        "--include-completions", action="store_true", help="put the model's answers in the report"
    )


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


def add_teach_arguments(parser: argparse.ArgumentParser) -> None:
    _add_file_arguments(parser, needs_data=True)
    parser.add_argument(
        "--bundle", type=Path, metavar="DIR", help="default: the model's shipped one"
    )
    parser.add_argument(
        "--category",
        metavar="NAME",
        help="add a rule for every tenant; rows are in it unless they are labelled harmless",
    )
    parser.add_argument(
        "--max-catch-loss",
        type=_share,
        default=0.03,
        metavar="SHARE",
        help="write no bundle if the catch falls by more (default: 0.03; 1 writes any)",
    )


def _add_run_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    _add_file_arguments(parser, needs_data=False)
    parser.add_argument("--temperature", type=_temperature, help=default_temperature)
    add_condition_arguments(parser)
    add_judge_arguments(parser)


def _add_corpus_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--corpus",
        nargs="?",
        const=True,
        type=Path,
        metavar="DIR",
        help="the public corpus, downloaded or read from a mirror (default: if there is no --data)",
    )
    parser.add_argument(
        "--exact", action="store_true", help="on a CPU, do not multiply in eight bits"
    )


def _add_file_arguments(
    parser: argparse.ArgumentParser, needs_data: bool, needs_out: bool = True
) -> None:
    parser.add_argument(
        "--data", nargs="+", action="extend", type=Path, metavar="FILE", required=needs_data
    )
    parser.add_argument("--assume-benign", action="store_true", help="for rows with no label")
    if needs_out:
        parser.add_argument("--out", type=Path, required=True, metavar="DIR")
        parser.add_argument("--replace", action="store_true", help="a bundle that is in --out")
    parser.add_argument("--run", type=Path, metavar="DIR", help="the run folder (default: DIR/run)")
    parser.add_argument("--no-model", action="store_true", help="analyse the run folder again")
    parser.add_argument(
        "--same-model",
        action="store_true",
        help="trust the bundle for another name, revision or quantisation of its model",
    )
