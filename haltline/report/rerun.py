"""Send logged requests through the model again, for a bundle whose weights the log never met."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from haltline.bundle.store import Bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.collect.workspace import open_workspace
from haltline.calibrate.plan import as_judged_by
from haltline.data.rows import Row
from haltline.errors import InputError
from haltline.monitor.log_format import LoggedRequest, LogLine


def rerun(
    lines: Sequence[LogLine], bundle: Bundle, model: str | None, engine_flags: Sequence[str]
) -> Iterator[Sample | None]:
    """None for a line that has no text. The answers are new ones, and are not kept."""
    rows = [row and as_judged_by(bundle, row) for row in map(_row, lines)]
    if not any(rows):
        raise InputError("--rerun needs the requests' text. Serve with --log-text.")
    with tempfile.TemporaryDirectory() as folder:
        args = argparse.Namespace(run=Path(folder), model=model, no_model=False, same_model=True)
        with open_workspace("replay", args, engine_flags, bundle) as workspace:
            settings = workspace.settings_for(None, bundle.manifest.margin.lexicon.union)
            collector = Collector(workspace, settings)
            samples = collector.samples(collector.collect(list(filter(None, rows))))
            yield from (next(samples) if row else None for row in rows)


def _row(line: LogLine) -> Row | None:
    body = line.model_dump(include=set(LoggedRequest.model_fields), exclude_none=True)
    if "prompt" in body:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    return (
        Row(body, False, line.request_id)
        if body.get("messages") and line.part != "answer"
        else None
    )
