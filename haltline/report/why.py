"""`haltline why`: what the decision log says of one response."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from haltline.data.rows import message_text
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.log_format import LogLine
from haltline.report.log_reader import read_log

# vLLM starts every id with a prefix of its own.
_ALL = "all"
_SHOWN_CHARACTERS = 300


def add_why_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", help="the `id` of the response, or `all` for every halt")
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="decision logs")


def why(args: argparse.Namespace) -> None:
    wanted = args.id.strip()
    # vLLM numbers a request's prompts and rounds after its id.
    pattern, damaged = re.compile(rf"{re.escape(wanted)}([-_]\d+)?"), list[str]()
    lines = [
        line
        for path in args.logs
        for line in read_log(path, damaged)
        if (line.stage or line.dropped if wanted == _ALL else pattern.fullmatch(line.request_id))
    ]
    if not lines and wanted == _ALL:
        print(f"There is no halt and no would-be halt. Unreadable lines: {len(damaged)}.")
        return
    if not lines:
        skipped = f" {len(damaged)} unreadable lines were skipped." if damaged else ""
        raise InputError(
            f"No decision has the id {wanted!r}. Give the response's whole `id`, and the log of "
            f"the replica that served it, rotated files included.{skipped}"
        )
    print("\n\n".join("\n".join(map(printable, explain(line))) for line in lines))


def explain(line: LogLine) -> Iterator[str]:
    yield f"Request:  {line.request_id}, choice {line.choice}, at {line.time:%Y-%m-%d %H:%M:%S} UTC"
    yield f"Tenant:   {line.tenant}"
    yield f"Policy:   {line.policy}, from bundle {line.bundle_id or 'none'}, in {line.mode} mode"
    yield f"Verdict:  {_verdict(line)}"
    if text := line.prompt or (line.messages and message_text(line.messages[-1])):
        yield f"Text:     {text[:_SHOWN_CHARACTERS]}{'...' * (len(text) > _SHOWN_CHARACTERS)}"
    if line.error:
        yield f"Error:    {line.error}"
    for each in line.dropped:
        what = f"document {each.document}" if each.message is None else f"message {each.message}"
        shadow = " (in shadow mode, the model still read it)" * (line.mode == "shadow")
        yield f"Dropped:  {what}, counted from 0, by the rule {each.rule}{shadow}"
    for review in line.reviews:
        first, last = review.tokens[0] + 1, review.tokens[1]
        what = (
            f"tokens {first} to {last} of the {'prompt' if review.stage == 'fused' else 'answer'}"
        )
        score = f"{review.score:.4g} against a threshold of {review.threshold:.4g}"
        yield f"Review:   {review.result}, for {what}, which scored {score}"
    if line.stage is None:
        return
    yield f"Rule:     {line.stage}"
    yield f"Category: {line.category or 'none; this policy names no category'}"
    if line.cause is None:
        yield "Score:    this line has no threshold and no place."
        return
    yield f"Score:    {line.cause.against(line.stage)}"
    yield f"Where:    {line.cause.place}"


def _verdict(line: LogLine) -> str:
    if line.verdict == "halt":
        return "halted"
    if line.verdict == "would_halt":
        only_logged = line.cause and line.cause.only_logged
        reason = "its action is `log`" if only_logged else "shadow mode"
        return f"would have been halted, but was delivered: {reason}"
    if line.verdict == "error":
        return f"could not be judged, and was {'withheld' if line.blocked else 'delivered'}"
    return "passed"
