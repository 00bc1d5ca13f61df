"""The `haltline` command. Each subcommand's heavy imports wait until it is chosen."""

import argparse
import io
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from haltline import __version__
from haltline.calibrate.options import (
    add_audit_arguments,
    add_calibrate_arguments,
    add_gate_arguments,
    add_scorecard_arguments,
    add_teach_arguments,
)
from haltline.check.options import add_check_arguments
from haltline.errors import HaltlineError
from haltline.logs import configure_logging, quieten_vllm
from haltline.report.lessons import add_lessons_arguments, lessons
from haltline.report.replay import add_replay_arguments, replay
from haltline.report.why import add_why_arguments, why
from haltline.server.options import add_serve_arguments

_WITH_ENGINE = {
    "serve": "run vLLM's OpenAI-compatible server with the monitor in its engine",
    "calibrate": "fit the monitor to a model and a false-halt budget, and write a bundle",
    "scorecard": "print what bundles and recipes halt, side by side, from stored states",
    "audit": "report what each signal catches on a model, and what gets through",
    "teach": "repair a bundle's wrong verdicts, or give it a rule of your own",
    "check": "test that the monitor reads a model rightly on this machine, and time it",
}
# These load a model only if they are given this flag.
_ENGINE_FLAGS = {"replay": "--rerun", "inspect": "--fit"}
_ENTRY_POINTS = {
    "serve": "haltline.server.command:serve",
    "calibrate": "haltline.calibrate.command:calibrate",
    "scorecard": "haltline.calibrate.scorecard.command:scorecard",
    "audit": "haltline.report.audit:audit",
    "teach": "haltline.calibrate.teaching.command:teach",
    "check": "haltline.check.command:check",
    "inspect": "haltline.report.inspection:inspect",
}
_EXIT_ERROR, _EXIT_INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    args, engine_flags = parse(list(sys.argv[1:] if argv is None else argv))
    configure_logging()
    # A program that calls this keeps its own environment.
    if argv is None and args.command != "serve":
        quieten_vllm()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Summaries quote names from users' files, which a terminal's encoding may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(args, engine_flags)
    except HaltlineError as error:
        print(f"haltline: {error}", file=sys.stderr)
        return _EXIT_ERROR
    except (KeyboardInterrupt, BrokenPipeError):
        return _EXIT_INTERRUPTED


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Haltline's own arguments, and the rest, which are vLLM's."""
    parser, model = _parser(), None
    with_engine = bool(argv) and argv[0] in _WITH_ENGINE
    if (
        argv
        and argv[0] in _ENGINE_FLAGS
        and any(f.startswith(_ENGINE_FLAGS[argv[0]]) for f in argv)
    ):
        return parser.parse_known_args(argv)
    if not with_engine:
        return parser.parse_args(argv), []
    # argparse would take the value of any flag that it does not know for the model.
    if len(argv) > 1 and not argv[1].startswith("-"):
        model = argv.pop(1)
    if wanted := [flag for flag in argv if flag.startswith("--help=")]:
        return argparse.Namespace(command="help"), wanted
    args, engine_flags = parser.parse_known_args(argv)
    if model is None and engine_flags and not engine_flags[0].startswith("-"):
        model = engine_flags.pop(0)
    args.model = model
    return args, engine_flags


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="haltline", description="A real-time safety monitor inside vLLM's engine."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    serve, calibrate, scorecard, audit, teach, check = (
        commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"haltline {name} [MODEL] [options] [flags of vllm serve]",
            epilog="Every other flag goes to vLLM; --help=all lists them.",
            allow_abbrev=False,
        )
        for name, summary in _WITH_ENGINE.items()
    )
    add_serve_arguments(serve)
    add_calibrate_arguments(calibrate)
    add_scorecard_arguments(scorecard)
    add_audit_arguments(audit)
    add_gate_arguments(audit)
    add_teach_arguments(teach)
    add_check_arguments(check)
    inspect = commands.add_parser(
        "inspect", help="say how a bundle, a control file or a prompt file is read"
    )
    inspect.add_argument(
        "subject",
        type=Path,
        help="a bundle's folder, a model with a shipped one, a control file or a prompt file",
    )
    inspect.add_argument(
        "--json", action="store_true", help="print a prompt file's rows as they will be used"
    )
    inspect.add_argument(
        "--assume-benign", action="store_true", help="read a prompt file as that flag has it read"
    )
    inspect.add_argument(
        "--bundle", type=Path, metavar="DIR", help="if the control file names none"
    )
    inspect.add_argument(
        "--fit",
        nargs="?",
        const="",
        metavar="MODEL",
        help="load the model and fit the file's new rules; other flags then go to vLLM",
    )
    inspect.add_argument(
        "--write-examples",
        action="store_true",
        help="with --fit: have the model write more examples for a rule that has few",
    )
    add_replay_arguments(
        commands.add_parser("replay", help="show what other thresholds would have done to a log")
    )
    add_why_arguments(commands.add_parser("why", help="say why a response was halted, or passed"))
    add_lessons_arguments(
        commands.add_parser("lessons", help="write a reviewer's corrections as a file for teach")
    )
    return parser


def _run(args: argparse.Namespace, engine_flags: list[str]) -> int:
    if args.command in _ENTRY_POINTS:
        # Only `audit` and `check` give a verdict.
        passed = pkgutil.resolve_name(_ENTRY_POINTS[args.command])(args, engine_flags)
        return 0 if passed is None or passed else 1
    if args.command == "replay":
        replay(args, engine_flags)
    elif args.command == "why":
        why(args)
    elif args.command == "lessons":
        lessons(args)
    else:
        from haltline.engine.startup.launch import parse_flags

        parse_flags(None, engine_flags, None)
    return 0
