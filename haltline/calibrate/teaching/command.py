"""`haltline teach`: from a bundle and a few examples to a new bundle."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from haltline.bundle.held_out import TAUGHT, HeldOut
from haltline.bundle.store import DEFAULT_MODEL, Bundle, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.collect.workspace import load_prompts, open_workspace
from haltline.calibrate.kept_rows import answer_parts, kept_row
from haltline.calibrate.plan import read_whole, with_whole_answer
from haltline.calibrate.teaching.corrections import correct
from haltline.calibrate.teaching.lessons import Example
from haltline.calibrate.teaching.own_category import add_category, check_count, check_name
from haltline.calibrate.teaching.report import category_lines, change_lines, correction_lines
from haltline.calibrate.verdicts import stage_scores
from haltline.data.files.prompt_files import PromptSet
from haltline.data.rows import Row, changed
from haltline.errors import BundleError, InputError
from haltline.logs import printable
from haltline.monitor.frames import present

_ANSWER_TOKENS = 512


def teach(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    if args.category is not None:
        check_name(args.category)
    before = load_bundle(args.bundle or Path(args.model or DEFAULT_MODEL))
    read = load_prompts(args, assume_harmful=args.category is not None)
    rows = rows_for(before, read, is_category=args.category is not None)
    with open_workspace("teach", args, engine_flags, before) as workspace:
        workspace.check_out()
        collector = Collector(workspace, workspace.settings_for(None, ()))
        workspace.run.set_rows(workspace.job, rows := collector.collect(rows))
        workspace.stop_engine()
        examples = [example_of(before, sample) for sample in collector.samples(rows)]
        after, lines = taught(before, examples, args.category)
        workspace.save(after)
    after = load_bundle(args.out)
    print("", *map(printable, [*lines, "", *change_lines(before, after)]), sep="\n")
    print(f"\nBundle {after.id} is in {args.out}. Name it in the control file to load it.")


def taught(
    bundle: Bundle, examples: Sequence[Example], category: str | None
) -> tuple[Bundle, list[str]]:
    """The new bundle, and what to say of the examples."""
    if category is None:
        corrected = correct(bundle, _kept(bundle), examples)
        bundle, lines = corrected.bundle, list(correction_lines(examples, corrected))
    else:
        lines = []
        for is_answer in (False, True):
            alike = [each for each in examples if each.is_answer == is_answer]
            if any(each.harmful for each in alike):
                added = add_category(bundle, _kept(bundle), category, alike)
                bundle, lines = added.bundle, [*lines, *category_lines(added)]
    provenance, name = bundle.manifest.provenance, f"taught {category or 'corrections'}"
    count = len({each.goal for each in examples})
    count += 0 if category else provenance.sources.get(name, 0)
    changes = {"sources": provenance.sources | {name: count}, "left_out_catch": {}}
    return bundle.with_manifest(provenance=provenance.model_copy(update=changes)), lines


def example_of(bundle: Bundle, sample: Sample) -> Example:
    row, points = sample.row, None
    harmful = bool(row.answer_harmful) if row.answer else row.harmful
    kept = kept_row(bundle, sample, TAUGHT[harmful], stage_scores(bundle, sample))
    if row.answer:
        states = present(sample.frame.states, "states")[1:]
        points = answer_parts(bundle, _kept(bundle).spaces["answer"], states, run=1).points
    elif harmful:
        # Nobody has said that the answer which it drew is harmful.
        kept = replace(kept, parts={"fused": kept.parts["fused"]})
    name = row.id or " ".join(row.user_turns[-1].split())[:60]
    return Example(name, row.goal_id, harmful, kept, bool(row.answer), points)


def _kept(bundle: Bundle) -> HeldOut:
    if bundle.held_out is None:
        raise BundleError(
            "This bundle keeps no held-out rows, so nothing could show what teaching does to it. "
            "Fit it again with `haltline calibrate`, with the default policy."
        )
    return bundle.held_out


def rows_for(bundle: Bundle, read: PromptSet, is_category: bool) -> list[Row]:
    has_answers = "answer" in _kept(bundle).spaces
    prompts, answers = read.prompts, read.answers
    if answers and not has_answers:
        raise InputError("This bundle has no answer stage, so it cannot be taught answers.")
    if not prompts and not answers:
        raise InputError("No example is left: every row's label conflicts with another's.")
    if is_category:
        kinds = {
            "prompts": {each.goal_id for each in prompts if each.harmful},
            "answers": {each.goal_id for each in answers if each.answer_harmful},
        }
        for kind, goals in kinds.items():
            if goals or not any(kinds.values()):
                check_count(len(goals), kind)
    # A harmless prompt may have been halted for its answer.
    rows = [
        with_whole_answer(row) if has_answers and not (is_category or row.harmful) else row
        for row in changed(prompts, steps=bundle.manifest.margin.rule.steps)
    ]
    return changed([*rows, *(read_whole(each, _ANSWER_TOKENS) for each in answers)], split="test")
