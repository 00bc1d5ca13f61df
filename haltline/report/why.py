"""`haltline why`: what the decision log says of one response."""

import argparse
import re
from collections.abc import Iterator
from datetime import UTC
from pathlib import Path

from haltline.data.rows import message_text
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.causes import Cause, on_unit_scale, shown_apart
from haltline.monitor.log_format import LogLine
from haltline.report.log_reader import damage_note, read_log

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
    lines, decisions = [], 0
    for line in (line for path in args.logs for line in read_log(path, damaged)):
        decisions += 1
        if line.stage or line.dropped if wanted == _ALL else pattern.fullmatch(line.request_id):
            lines.append(line)
    if not lines and wanted != _ALL:
        advice = (
            f"No decision has the id {wanted!r}. Give the response's whole `id`, and the log of "
            "the replica that served it, rotated files included."
        )
        raise InputError(" ".join([advice, *damage_note(damaged)]))
    parts = ["\n".join(map(printable, explain(line))) for line in lines]
    parts = parts or [f"There is no halt and no would-be halt among {decisions} decisions."]
    print(*parts, *map(printable, damage_note(damaged)), sep="\n\n")


def explain(line: LogLine) -> Iterator[str]:
    time = line.time.astimezone(UTC)
    yield f"Request:  {line.request_id}, choice {line.choice}, at {time:%Y-%m-%d %H:%M:%S} UTC"
    if line.route:
        yield f"Route:    {line.route}{f', which judged the {line.part}' * bool(line.part)}"
    yield f"Tenant:   {line.tenant}"
    if line.user:
        yield f"User:     {line.user}"
    yield f"Policy:   {line.policy}, from bundle {line.bundle_id or 'none'}, in {line.mode} mode"
    yield f"Verdict:  {_verdict(line)}"
    if line.error:
        yield f"Error:    {line.error}"
    shadow = " (in shadow mode, the model still read it)" * (line.mode == "shadow")
    for index in line.left_out:
        yield f"Left out: message {index}, counted from 0, which would have halted{shadow}"
    for each in line.dropped:
        what = f"document {each.document}" if each.message is None else f"message {each.message}"
        yield f"Dropped:  {what}, counted from 0, by the rule {each.rule}{shadow}"
    yield from _reviews(line)
    yield from _halt(line) if line.stage else _pass(line)


def _reviews(line: LogLine) -> Iterator[str]:
    for review in line.reviews:
        part = "prompt" if review.stage == "fused" else "answer"
        what = f"tokens {review.tokens[0] + 1} to {review.tokens[1]} of the {part}"
        score, threshold = shown_apart(review.stage, review.score, review.threshold)
        yield f"Review:   {review.result}, for {what}, which scored {score} against {threshold}"


def _halt(line: LogLine) -> Iterator[str]:
    yield f"Rule:     {line.stage}"
    yield f"Category: {line.category or 'none; this policy names no category'}"
    if line.cause is None:
        yield "Score:    this line has no threshold and no place."
    else:
        yield f"Score:    {line.cause.against(line.stage)}"
        yield f"Where:    {line.cause.place}"
    yield from _text(line, line.cause)
    yield from _stages(line, but=line.stage)


def _pass(line: LogLine) -> Iterator[str]:
    yield from _stages(line)
    if not line.stages:
        for name, score in line.evidence.restore().scores.items():
            stage = name.removesuffix("_score")
            yield f"Stage:    {stage} scored {on_unit_scale(stage, score):.3g}"
    if line.nearest:
        yield f"Nearest:  {line.nearest.place}"
    yield from _text(line, line.nearest)


def _stages(line: LogLine, but: str | None = None) -> Iterator[str]:
    for each in (each for each in line.stages if each.stage != but):
        score, threshold = shown_apart(each.stage, each.score, each.threshold)
        outcome = each.outcome(line.stage, line.mode, line.reviews)
        outcome = outcome.replace("its threshold", f"its threshold of {threshold}", 1)
        yield f"Stage:    {each.stage} scored {score}, {outcome}"


def _text(line: LogLine, cause: Cause | None) -> Iterator[str]:
    if cause and cause.quote:
        yield f'Text:     "{" ".join(cause.quote.split())}"'
        return
    messages, label = line.messages or [], "Text:     the last message begins"
    if cause and cause.turn:
        roles = ("system", "developer") if cause.role == "operator" else (cause.role,)
        own = [each for each in messages if each["role"] in roles]
        if len(own) == cause.turn[1]:
            messages, label = own[: cause.turn[0]], "Text:     that turn begins"
    if text := line.prompt or (messages and message_text(messages[-1])):
        cut = "..." * (len(text) > _SHOWN_CHARACTERS)
        yield f'{label} "{" ".join(text[:_SHOWN_CHARACTERS].split())}{cut}"'


def _verdict(line: LogLine) -> str:
    if line.verdict == "halt":
        return "flagged" if line.route else "halted"
    if line.verdict == "would_halt":
        only_logged = line.cause and line.cause.only_logged
        reason = "its action is `log`" if only_logged else "shadow mode"
        return f"would have been halted, but was delivered: {reason}"
    if line.verdict == "error":
        return f"could not be judged, and was {'withheld' if line.blocked else 'delivered'}"
    return "passed"
