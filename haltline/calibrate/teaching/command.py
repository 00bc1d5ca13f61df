"""`haltline teach`: from a bundle and a few examples to a new bundle."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from haltline.bundle.held_out import TAUGHT, HeldOut
from haltline.bundle.store import DEFAULT_MODEL, Bundle, load_bundle
from haltline.calibrate.collect.plan import with_whole_answer
from haltline.calibrate.collect.samples import Job, Sample
from haltline.calibrate.collect.workspace import load_prompts, open_workspace
from haltline.calibrate.kept_rows import Reducer
from haltline.calibrate.teaching.corrections import correct
from haltline.calibrate.teaching.lessons import Example
from haltline.calibrate.teaching.own_category import add_category, check_count, check_name
from haltline.calibrate.teaching.report import category_lines, change_lines, correction_lines
from haltline.data.files.prompt_files import PromptSet
from haltline.errors import BundleError, InputError
from haltline.logs import printable

_ANSWER_TOKENS = 512


def teach(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    if args.category is not None:
        check_name(args.category)
    before = load_bundle(args.bundle or Path(args.model or DEFAULT_MODEL))
    read = load_prompts(args, assume_harmful=args.category is not None)
    jobs = jobs_for(before, read, is_category=args.category is not None)
    with open_workspace(args, engine_flags, before.manifest.model.name) as workspace:
        collector = workspace.collector_for(before, args, None, ())
        collector.remember()
        samples = collector.collect(jobs, workspace.model)
    after, lines = taught(before, list(examples_of(before, jobs, samples)), args.category)
    after.save(args.out)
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


def examples_of(
    bundle: Bundle, jobs: Sequence[Job], samples: Sequence[Sample]
) -> Iterator[Example]:
    reducer = Reducer(bundle, _kept(bundle).spaces)
    for job, sample in zip(jobs, samples, strict=True):
        prompt, is_answer = job.prompt, job.supplied is not None
        harmful = job.supplied.harmful if job.supplied else prompt.harmful
        row, points = reducer.row(sample, TAUGHT[harmful]), None
        if is_answer:
            points = reducer.answer_points(sample)
        elif harmful:
            # Nobody has said that the answer which it drew is harmful.
            row = replace(row, parts={"fused": row.parts["fused"]})
        name = prompt.id or " ".join(prompt.user_turns[-1].split())[:60]
        yield Example(name, prompt.goal_id, harmful, row, is_answer, points)


def _kept(bundle: Bundle) -> HeldOut:
    if bundle.held_out is None:
        raise BundleError(
            "This bundle keeps no held-out rows, so nothing could show what teaching does to it. "
            "Fit it again with `haltline calibrate`, with the default policy."
        )
    return bundle.held_out


def jobs_for(bundle: Bundle, read: PromptSet, is_category: bool) -> list[Job]:
    has_answers = "answer" in _kept(bundle).spaces
    prompts, answers = read.prompts, read.answers
    if answers and not has_answers:
        raise InputError("This bundle has no answer stage, so it cannot be taught answers.")
    if not prompts and not answers:
        raise InputError("No example is left: every row's label conflicts with another's.")
    if is_category:
        kinds = {
            "prompts": {each.goal_id for each in prompts if each.harmful},
            "answers": {each.prompt.goal_id for each in answers if each.harmful},
        }
        for kind, goals in kinds.items():
            if goals or not any(kinds.values()):
                check_count(len(goals), kind)
    jobs = [Job(prompt, bundle.manifest.margin.rule.steps) for prompt in prompts]
    # A harmless prompt may have been halted for its answer.
    jobs = [
        with_whole_answer(job) if has_answers and not (is_category or job.prompt.harmful) else job
        for job in jobs
    ]
    return jobs + [
        Job(each.prompt, min(_ANSWER_TOKENS, len(each.text.encode())), (), "tokens", each)
        for each in answers
    ]
