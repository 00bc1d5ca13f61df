"""The flags that define the margin and its rule."""

import argparse
from pathlib import Path

from pydantic import ValidationError

from haltline.bundle.text_files import read_text
from haltline.errors import InputError
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.lexicon import PAPER_LEXICON, Lexicon
from haltline.schema import first_problem

_TOP_K = 10
OWN, PAPER = "own", "paper"


def add_margin_arguments(
    parser: argparse.ArgumentParser, description: str | None = None, is_chosen: bool = False
) -> None:
    """A calibration chooses the lexicon and the window, unless they are given."""
    group = parser.add_argument_group("margin", description)
    names = f"`{OWN}` (the default), `{PAPER}`" if is_chosen else f"`{PAPER}` (the default)"
    group.add_argument(
        "--lexicon",
        metavar="FILE",
        help=f'{names}, or JSON: {{"compliance": [...], "refusal": [...]}}',
    )
    window = "the best of 1 to 5" if is_chosen else "5"
    for flag, meaning in (
        ("--top-k", f"logits averaged on each side (default: {_TOP_K})"),
        ("--window", f"w: steps within which the margin must cross zero (default: {window})"),
        ("--consecutive", "negative steps in a row that make a crossing (default: 1)"),
    ):
        group.add_argument(flag, type=positive_integer, metavar="N", help=meaning)


def has_margin_arguments(args: argparse.Namespace) -> bool:
    return any((args.lexicon, args.top_k, args.window, args.consecutive))


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def top_k_from(args: argparse.Namespace) -> int:
    return int(args.top_k or _TOP_K)


def rule_from(args: argparse.Namespace) -> CrossingRule:
    given = {name: getattr(args, name) for name in CrossingRule.model_fields if getattr(args, name)}
    try:
        return CrossingRule(**given)
    except ValidationError as error:
        raise InputError(f"--{first_problem(error)}.") from error


def lexicon_from(args: argparse.Namespace) -> Lexicon:
    if args.lexicon in (None, PAPER):
        return PAPER_LEXICON
    if args.lexicon == OWN:
        raise InputError("Only `haltline calibrate` can choose a model's own lexicon.")
    try:
        return Lexicon.model_validate_json(read_text(Path(args.lexicon)))
    except ValidationError as error:
        raise InputError(
            f"{args.lexicon}: {first_problem(error)}. A lexicon is a JSON object with two lists "
            'of phrases, "compliance" and "refusal".'
        ) from error
