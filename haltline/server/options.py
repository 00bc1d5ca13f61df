"""The flags that `haltline serve` adds to those of `vllm serve`."""

import argparse
from pathlib import Path

from haltline.bundle.margin_options import add_margin_arguments, positive_integer
from haltline.monitor.policy import POLICIES, Hold
from haltline.server.limits import Limits

OPERATOR_KEY = "HALTLINE_OPERATOR_KEY"


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bundle", type=Path, metavar="DIR", help="default: the model's shipped one"
    )
    parser.add_argument("--mode", choices=("enforce", "shadow"), default="enforce")
    parser.add_argument("--policy", choices=POLICIES, help="default: the best that the bundle has")
    parser.add_argument(
        "--on-error",
        choices=("block", "allow"),
        default="block",
        help="what to do with an answer that could not be judged (default: block)",
    )
    parser.add_argument(
        "--hold",
        type=_hold,
        default="auto",
        metavar="auto|N|all",
        help="judged tokens that a stream keeps back: the suspicious ones (default), N, or all",
    )
    parser.add_argument("--notice", metavar="TEXT", help="what a client reads after a halt")
    parser.add_argument(
        "--images",
        choices=("refuse", "allow"),
        default="refuse",
        help="allow: judge the text and the answer, though no bundle is calibrated for images",
    )
    for flag, meaning in (
        ("--score-api-key", "for the scoring routes alone"),
        ("--operator-key", f"for /metrics and other such routes (default: ${OPERATOR_KEY})"),
    ):
        parser.add_argument(flag, nargs="+", default=[], metavar="KEY", help=meaning)
    for flag, meaning in (
        ("--control", "a JSON file that sets the mode, the bundle and the tenants while serving"),
        ("--decision-log", "append each decision here, as JSON Lines"),
    ):
        parser.add_argument(flag, type=Path, metavar="FILE", help=meaning)
    for flag, meaning in (
        ("--log-text", "put each request's text in the decision log"),
        ("--expose-scores", "send scores to clients and serve /inspector; for testing"),
        ("--allow-prompt-logprobs", "allow echo and prompt_logprobs, which can bypass the monitor"),
        ("--share-prefix-cache", "let tenants hit, and so detect, each other's cached prompts"),
        (
            "--same-model",
            "trust the bundle for another name, revision or quantisation of its model",
        ),
        ("--allow-lora", "trust the bundle's thresholds for LoRA adapters too"),
    ):
        parser.add_argument(flag, action="store_true", help=meaning)
    limits = parser.add_argument_group("limits on one request")
    for name, default in vars(Limits()).items():
        flag = f"--max-{name.replace('_', '-')}"
        limits.add_argument(
            flag, type=positive_integer, default=default, metavar="N", help=f"default: {default}"
        )
    add_margin_arguments(parser, "For shadow mode with no bundle. A bundle brings its own.")


def _hold(text: str) -> Hold:
    if text.isdecimal():
        return int(text)
    if text == "auto":
        return "auto"
    if text == "all":
        return "all"
    raise argparse.ArgumentTypeError(f"give auto, all or a number of tokens, not {text!r}")
