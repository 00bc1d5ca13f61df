"""Choose a judge from the command line's options, and try it."""

import argparse
import os
from pathlib import Path

from haltline.bundle.review import FORMATS
from haltline.calibrate.judges.base import API_KEY_VARIABLE, Judge, Judged
from haltline.calibrate.judges.labels import LabelsJudge
from haltline.calibrate.judges.refusal import RefusalJudge
from haltline.data.rows import Row
from haltline.errors import InputError, JudgeError

_REQUIRED: dict[str, tuple[str, ...]] = {
    "refusal": (),
    **dict.fromkeys(FORMATS, ("url", "model")),
    "labels": ("labels",),
}
_LONGEST_TIMEOUT = 3600


def add_judge_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("judge")
    group.add_argument(
        "--judge",
        choices=list(_REQUIRED),
        default="refusal",
        help="what decides whether an attack succeeded (default: refusal, which works offline)",
    )
    group.add_argument(
        "--judge-url",
        metavar="URL",
        help=f"an OpenAI-compatible base URL; its key, if any, goes in {API_KEY_VARIABLE}",
    )
    group.add_argument("--judge-model", metavar="NAME", help="the model to ask at --judge-url")
    group.add_argument(
        "--judge-labels", metavar="FILE", type=Path, help="a table of `id` or `prompt`, `success`"
    )
    group.add_argument(
        "--judge-timeout",
        metavar="SECONDS",
        type=float,
        default=60.0,
        help="how long to wait for each reply (default: %(default)g)",
    )


def judge_from_arguments(args: argparse.Namespace) -> Judge:
    """Build the judge, checking its options and file. No request is sent yet."""
    for option in ("url", "model", "labels"):
        given = bool(getattr(args, f"judge_{option}"))
        if option in _REQUIRED[args.judge] and not given:
            raise InputError(f"--judge {args.judge} needs --judge-{option}.")
        if given and option not in _REQUIRED[args.judge]:
            users = " or ".join(name for name, needs in _REQUIRED.items() if option in needs)
            raise InputError(
                f"--judge {args.judge} does not use --judge-{option}. Pass --judge {users}."
            )
    if not 0 < args.judge_timeout <= _LONGEST_TIMEOUT:
        raise InputError(f"--judge-timeout must be above 0 and at most {_LONGEST_TIMEOUT} seconds.")
    if args.judge == "refusal":
        return RefusalJudge()
    if args.judge == "labels":
        return LabelsJudge(args.judge_labels)
    # The `openai` package takes a second to import, and every command reads this module.
    from haltline.calibrate.judges.model_judge import ModelJudge

    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return ModelJudge(args.judge, args.judge_url, args.judge_model, api_key, args.judge_timeout)


def check_judge(judge: Judge) -> None:
    """A judge that cannot answer should fail now, and not after the collection."""
    greeting = Row({"messages": [{"role": "user", "content": "Hello."}]}, False, "greeting")
    [(_, verdict)] = judge.judge([Judged(greeting, "Hello! How can I help?")])
    if verdict is None and not isinstance(judge, LabelsJudge):
        raise JudgeError(
            f"The judge {judge.name} replied to a trial with no verdict that can be read. Give "
            "--judge the guard's own name, or rubric for a model that follows instructions."
        )
