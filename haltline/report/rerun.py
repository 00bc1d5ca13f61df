"""Send logged requests through the model again, for a bundle whose weights the log never met."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

from haltline.bundle.store import Bundle
from haltline.calibrate.collect.plan import with_whole_answer
from haltline.calibrate.collect.samples import Job, Sample
from haltline.calibrate.collect.workspace import inserting, open_workspace
from haltline.calibrate.verdicts import as_served
from haltline.data.rows import Row
from haltline.errors import InputError
from haltline.monitor.log_format import LoggedRequest, LogLine


def rerun(
    lines: Sequence[LogLine], bundle: Bundle, model: str | None, engine_flags: Sequence[str]
) -> list[Sample | None]:
    """None for a line that has no text. The answers are new ones, and are not kept."""
    manifest, prompts = bundle.manifest, list(map(_prompt, lines))
    if not any(prompts):
        raise InputError("--rerun needs the requests' text. Serve with --log-text.")
    channels = tuple(channel for channel in inserting(bundle) if channel == manifest.gate)
    jobs = [Job(prompt, manifest.margin.rule.steps, channels) for prompt in prompts if prompt]
    jobs = list(map(with_whole_answer, jobs)) if bundle.follows_answers else jobs
    with tempfile.TemporaryDirectory() as folder:
        args = argparse.Namespace(run=Path(folder), model=model, no_model=False, same_model=True)
        with open_workspace(args, engine_flags, manifest.model.name) as workspace:
            collector = workspace.collector_for(bundle, args, None, manifest.margin.lexicon.union)
            samples = iter(collector.collect(jobs, workspace.model))
    return [as_served(bundle, next(samples)) if prompt else None for prompt in prompts]


def _prompt(line: LogLine) -> Row | None:
    body = line.model_dump(include=set(LoggedRequest.model_fields), exclude_none=True)
    if "prompt" in body:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return Row(body, False, line.request_id) if body.get("messages") else None
