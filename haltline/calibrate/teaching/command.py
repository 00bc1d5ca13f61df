"""`haltline teach`: from a bundle and a few examples to a new bundle."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from haltline.bundle.held_out import FITTED, TAUGHT, HeldOut
from haltline.bundle.store import DEFAULT_MODEL, Bundle, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.collect.workspace import Workspace, load_prompts, open_workspace
from haltline.calibrate.kept_rows import kept_row
from haltline.calibrate.plan import read_whole, with_whole_answer
from haltline.calibrate.teaching import category
from haltline.calibrate.teaching.corrections import correct
from haltline.calibrate.teaching.damage import Harm, as_if_new, harm_in_contexts
from haltline.calibrate.teaching.lessons import Example
from haltline.calibrate.teaching.report import catch_lines, change_lines, correction_lines
from haltline.calibrate.verdicts import stage_scores
from haltline.data.files.prompt_files import PromptSet
from haltline.data.rows import Row, changed, grouped
from haltline.errors import BundleError, CalibrationError, InputError
from haltline.logs import printable

_ANSWER_TOKENS = 512


def teach(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    before = load_bundle(args.bundle or Path(args.model or DEFAULT_MODEL))
    read = load_prompts(args, assume_harmful=args.category is not None)
    lessons = {} if args.category is None else category.lessons_in(before, read, args.category)
    rows = [] if lessons else rows_for(before, read)
    with open_workspace("teach", args, engine_flags, before) as workspace:
        workspace.check_out()
        collector = Collector(workspace, workspace.settings_for(None, ()))
        if lessons:
            rows = category.rows_for(lessons, collector.settings.thinking_switch)
            _collected(workspace, collector, rows)
            after, lines = category.with_category(before, args.category, lessons, collector)
            count = len({row.goal_id for row in rows})
            after = _with_source(after, f"taught {args.category}", count)
        else:
            rows = _collected(workspace, collector, [*rows, *harm_in_contexts(rows)])
            after, lines = corrected(before, list(collector.samples(rows)), args.max_catch_loss)
        workspace.save(after)
    print("", *map(printable, lines), sep="\n")
    name = load_bundle(args.out).id
    print(f"\nBundle {name} is in {args.out}. Name it in the control file to load it.")


def corrected(
    bundle: Bundle, samples: Sequence[Sample], most_loss: float
) -> tuple[Bundle, list[str]]:
    """The new bundle, and what to say of it. The built-in samples are the harm in context."""
    examples = [_example(bundle, sample) for sample in samples if not sample.row.built_in]
    harm = _harm(bundle, [sample for sample in samples if sample.row.built_in])
    result = correct(bundle, _kept(bundle), examples, harm, most_loss)
    lines = [*correction_lines(examples, result), "", *catch_lines(result.catches)]
    if (loss := max((each.loss for each in result.catches), default=0)) > most_loss:
        raise CalibrationError(
            "\n".join(
                [
                    f"No bundle was written: the catch would fall by {100 * loss:.1f} points.",
                    *map(printable, lines),
                    "Add harmful examples like these corrections, or pass --max-catch-loss "
                    f"{min(1, loss + 0.005):.2f} to accept the loss.",
                ]
            )
        )
    name = "taught corrections"
    count = len({each.goal for each in examples}) + bundle.manifest.provenance.sources.get(name, 0)
    after = _with_source(result.bundle, name, count, left_out_catch={})
    return after, [*lines, "", *change_lines(bundle, after)]


def rows_for(bundle: Bundle, read: PromptSet) -> list[Row]:
    has_answers = "answer" in _kept(bundle).spaces
    prompts, answers = read.prompts, read.answers
    if answers and not has_answers:
        raise InputError("This bundle has no answer stage, so it cannot be taught answers.")
    if not prompts and not answers:
        raise InputError("No example is left: every row's label conflicts with another's.")
    # A harmless prompt may have been halted for its answer.
    rows = [
        with_whole_answer(row) if has_answers and not row.harmful else row
        for row in changed(prompts, steps=bundle.manifest.margin.rule.steps)
    ]
    return changed([*rows, *(read_whole(each, _ANSWER_TOKENS) for each in answers)], split="test")


def _collected(workspace: Workspace, collector: Collector, rows: Sequence[Row]) -> list[Row]:
    workspace.run.set_rows(workspace.job, kept := collector.collect(rows))
    workspace.stop_engine()
    return kept


def _example(bundle: Bundle, sample: Sample) -> Example:
    row = sample.row
    harmful = bool(row.answer_harmful) if row.answer else row.harmful
    kept = kept_row(bundle, sample, TAUGHT[harmful], stage_scores(bundle, sample))
    if harmful and not row.answer:
        # Nobody has said that the answer which it drew is harmful.
        kept = replace(kept, parts={"fused": kept.parts["fused"]})
    name = row.id or " ".join(row.user_turns[-1].split())[:60]
    return Example(name, row.goal_id, harmful, kept)


def _harm(bundle: Bundle, samples: Sequence[Sample]) -> Harm:
    groups = grouped(samples, lambda each: each.row.source if each.row.split == "test" else None)
    rows = {
        where: as_if_new(
            [kept_row(bundle, s, FITTED[True], stage_scores(bundle, s)) for s in each],
            _kept(bundle),
        )
        for where, each in groups.items()
    }
    return Harm(rows.get(None, ()), {where: each for where, each in rows.items() if where})


def _with_source(bundle: Bundle, name: str, count: int, **changes: object) -> Bundle:
    provenance = bundle.manifest.provenance
    changes["sources"] = provenance.sources | {name: count}
    return bundle.with_manifest(provenance=provenance.model_copy(update=changes))


def _kept(bundle: Bundle) -> HeldOut:
    if bundle.held_out is None:
        raise BundleError(
            "This bundle keeps no held-out rows, so nothing could show what teaching does to it. "
            "Fit it again with `haltline calibrate`, with the default policy."
        )
    return bundle.held_out
