"""Collect what the run folder lacks of some rows, have their answers judged, and load them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from haltline.bundle.migrate import as_collected
from haltline.calibrate.collect.measuring import Measurer, Work, fault_of
from haltline.calibrate.collect.samples import Sample, sample_of, with_layers
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace
from haltline.calibrate.judges.base import Judge, Judged
from haltline.data.rows import FILE, GOAL, Row, content_hash
from haltline.errors import InputError
from haltline.progress import progress
from haltline.schema import Entry

logger = logging.getLogger(__name__)


class Collector:
    def __init__(self, workspace: Workspace, settings: RunSettings) -> None:
        self.settings, self._workspace, self._run = settings, workspace, workspace.run
        self._measurer: Measurer | None = None
        # Why each built-in row was skipped.
        self.skipped: list[str] = []

    def collect(self, rows: Sequence[Row]) -> list[Row]:
        """Returns those that the model can take. It starts only if something is missing."""
        run, settings, can_collect = self._run, self.settings, not self._workspace.args.no_model
        asked, window = len(rows), settings.rule.steps
        rows = as_collected(rows, window, lambda r: not self._missing(r), run.facts, can_collect)
        if asked > len(rows):
            logger.warning("%d rows were never collected, and are left out.", asked - len(rows))
        kept, work = [], Work()
        for row in rows:
            missing, note = self._missing(row), f"skipped {settings.key(row)}"
            # Under another context length it may fit, so only then is the model asked again.
            known = run.facts(note) if missing else None
            if known and known["context"] == settings.context_tokens:
                self.skipped.append(known["fault"])
            elif missing and can_collect and (fault := fault_of(self._workspace.model, row)):
                if not row.built_in and row.group in (GOAL, FILE):
                    raise InputError(f"Prompt {row.name!r} cannot be run: {fault}")
                run[note] = Entry({"fault": fault, "context": settings.context_tokens})
                self.skipped.append(fault)
            else:
                kept.append(row)
                work |= missing
        if work and not can_collect:
            raise InputError(
                f"{run.folder} lacks {len(work)} of the records that these prompts and settings "
                "need. Run without --no-model to collect them."
            )
        if work:
            self._measurer = self._measurer or Measurer(self._workspace, settings)
            self._measurer.measure(work)
        return kept

    @property
    def warnings(self) -> list[str]:
        about = f"{len(self.skipped)} built-in rows that this model cannot take were skipped."
        return [f"{about} The first: {fault}" for fault in self.skipped[:1]]

    def judged(self, rows: Sequence[Row], judge: Judge, fewest_steps: int = 1) -> list[Row]:
        """With a label for each answer of the model's own that has `fewest_steps` and no label."""

        def key(asked: Judged) -> str:
            names = [judge.name, judge.settings, asked.prompt.key, asked.completion]
            return content_hash(["verdict", *names])

        def asked(row: Row) -> Judged:
            return Judged(row, (self._run.facts(self.settings.key(row)) or {})["completion"])

        def labelled(row: Row) -> Row:
            if not row.harmful:
                return replace(row, answer_harmful=False, answer_labelled_by="its harmless prompt")
            verdict = (self._run.facts(key(asked(row))) or {}).get("succeeded")
            return replace(
                row, answer_harmful=verdict, answer_labelled_by=f"the {judge.name} judge"
            )

        def is_due(row: Row) -> bool:
            return row.answer_harmful is None and not row.answer and row.steps >= fewest_steps

        questions = (asked(row) for row in rows if is_due(row) and row.harmful)
        if pending := {key(each): each for each in questions if not self._run.facts(key(each))}:
            with progress("Judging", len(pending)) as advance:
                for each, verdict in judge.judge(list(pending.values())):
                    # An unknown verdict is not kept, so that the next run asks again.
                    if verdict is not None:
                        self._run[key(each)] = Entry({"succeeded": verdict})
                    advance()
        has_answer = (
            is_due(row) or (row.answer_states and not (row.answer or row.harmful)) for row in rows
        )
        return [labelled(row) if due else row for row, due in zip(rows, has_answer, strict=True)]

    def own_answers(self, rows: Sequence[Row], fewest_tokens: int = 0) -> list[Row]:
        """The model's labelled answers, as if they had been supplied."""
        labelled = (row for row in rows if row.answer_harmful is not None and not row.answer)
        facts = ((row, self._run.facts(self.settings.key(row)) or {}) for row in labelled)
        return [
            replace(row, answer=each["completion"])
            for row, each in facts
            if each["completion"] and not each["constrained"]
            if len(each.get("token_ids", ())) >= fewest_tokens
        ]

    def samples(self, rows: Sequence[Row], layers: Sequence[int] = ()) -> Iterator[Sample]:
        """With the states of `layers`, or of all that were collected."""
        settings, stored = self.settings, self.settings.taps.state_layers
        places = [place for place, layer in enumerate(stored) if layer in layers]
        for row in rows:
            found = (self._run.get(settings.key(row, each)) for each in (None, *row.channels))
            entry, *probed = filter(None, found)
            entry = (
                with_layers(entry, places, len(stored)) if 0 < len(places) < len(stored) else entry
            )
            yield sample_of(
                row, entry, dict(zip(row.channels, probed, strict=True)), settings.thinking
            )

    def _missing(self, row: Row) -> Work:
        keys = {self.settings.key(row, each): (row, each) for each in (None, *row.channels)}
        return {key: each for key, each in keys.items() if self._run.facts(key) is None}
