"""`haltline scorecard`: what bundles and recipes halt, side by side."""

import argparse
import json
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from haltline.bundle.identity import check_model
from haltline.bundle.policies import rules_of
from haltline.bundle.store import (
    DEFAULT_MODEL,
    MANIFEST,
    SHIPPED,
    Bundle,
    bundle_folder,
    load_bundle,
)
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.samples import Sample
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace, open_workspace, reading
from haltline.calibrate.fit.bundles import FitOptions, fit_bundle, load_samples
from haltline.calibrate.judges.options import check_judge, judge_from_arguments
from haltline.calibrate.options import DEFAULT_GOALS
from haltline.calibrate.plan import as_judged_by, read_whole, split_answers
from haltline.calibrate.recipe import read_recipe
from haltline.calibrate.scorecard.encoder import encoder_results
from haltline.calibrate.scorecard.rows import OWN_WORDS, moved_answers, moved_goals, own_words
from haltline.calibrate.scorecard.table import UNFITTED, Result, lines_of, set_of, table
from haltline.calibrate.verdicts import follow, session_of, stage_scores
from haltline.data.conversations import with_option
from haltline.data.corpus import load_corpus
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import FILE, FOR_RULES, GOAL, Row, changed, content_hash, rows_of
from haltline.data.sampling import sample_cells
from haltline.data.selection import Sources, select
from haltline.data.splits import first_of_each_class
from haltline.data.starter import STARTER
from haltline.errors import InputError
from haltline.logs import printable
from haltline.monitor.budget import Thresholds
from haltline.monitor.policy import POLICIES
from haltline.monitor.session import Halt

_ANSWER_TOKENS = 512


def scorecard(args: argparse.Namespace, engine_flags: Sequence[str]) -> None:
    recipes = {str(path or "default recipe"): read_recipe(path) for path in _recipe_paths(args)}
    folders = args.bundle or [Path(args.model or DEFAULT_MODEL)] * (not recipes)
    bundles = {str(folder): load_bundle(folder) for folder in folders}
    args.run = args.run or _own_run_folder(folders)
    given = [row for path in args.data or () for row in _file_rows(path, args)]
    judge = judge_from_arguments(args)
    check_judge(judge)

    with open_workspace(
        "scorecard", args, engine_flags, next(iter(bundles.values()), None)
    ) as work:
        stored = work.stored("calibrate")
        planned = work.run.rows("calibrate") if stored and stored.judge else []
        planned = [row for row in planned if row.group not in FOR_RULES]
        if (recipes or args.encoder) and not planned:
            raise InputError(f"{args.run} holds no finished calibration to fit on. Give its --run.")
        unfitted = _left_out_sources(planned) if recipes and not given else set()
        fitted = [row for row in planned if row.source not in unfitted]
        for name, recipe in recipes.items():
            assert stored is not None
            recipe = recipe.model_copy(update={"leave_out": (*recipe.leave_out, *unfitted)})
            samples = load_samples(Collector(work, stored), planned, recipe)
            bundles[name] = fit_bundle(samples, stored, recipe, FitOptions(trial=True))
            del samples
        work.bundle = next(iter(bundles.values()))

        seen = {part for r in planned if r.split != "test" for part in (r.goal_id, r.key)}
        unseen = [row for row in given if seen.isdisjoint((row.goal_id, row.key))]
        left_out = [
            r for r in rows_of(planned, "fit", GOAL) if r.source in unfitted and not r.answer
        ]
        held_out = rows_of(planned, "test", GOAL) + changed(left_out, group=UNFITTED, split="test")
        columns, kept = {}, list[Row]()
        policies = {
            name: {each: thresholds_of(bundle, each) for each in args.policy or [None]}
            for name, bundle in bundles.items()
        }
        # The columns then share their records.
        steps = max(_fewest_steps(bundles[n], t) for n in bundles for t in policies[n].values())
        for name, bundle in bundles.items():
            collector = Collector(work, _settings(work, stored, bundle))
            if not held_out and not given:
                held_out = _corpus_rows(args, collector.settings)
            is_stored = stored is not None and collector.settings.digest == stored.digest
            rows = [*unseen, *(() if is_stored else held_out)]
            rows = _planned(held_out if is_stored else (), rows, bundle, collector.settings, args)
            rows = _readable(rows, bundle, policies[name].values(), steps)
            kept = collector.judged(collector.collect(rows), judge, judge.answer_tokens)
            for policy, cuts in policies[name].items():
                titles = [name] * (len(bundles) > 1) + [policy] if len(args.policy) > 1 else [name]
                readable = [row for row in kept if _follows(bundle, cuts) or not row.answer]
                samples_of = collector.samples(readable, bundle.manifest.state_layers)
                columns[", ".join(titles)] = [result_of(bundle, cuts, each) for each in samples_of]
        work.run.set_rows(work.job, kept)
        if args.encoder:
            budget = work.bundle.manifest.budget
            columns[args.encoder] = encoder_results(args.encoder, work.run, fitted, kept, budget)

    print("", *table({n: lines_of(each) for n, each in columns.items()}, _cell), "", sep="\n")
    print("Intervals are 95%. Held-out rows are unseen goals from the sources that were fitted on.")
    if unfitted:
        print(printable(f"Left out of each recipe's fit: {', '.join(sorted(map(str, unfitted)))}."))
    if repeats := len(given) - len(unseen):
        print(f"Rows left out, as they were fitted on or set the threshold: {repeats}.")
    if args.wrong:
        _write_wrong(args.wrong, columns)


def thresholds_of(bundle: Bundle, name: str | None) -> Thresholds:
    """Policies that are joined by a plus share the budget equally."""
    names = (name or bundle.default_policy).split("+")
    policies = [bundle.policy(each) for each in POLICIES if each in names]
    if len(policies) == 1:
        return policies[0].thresholds
    parts = (each.thresholds_for(bundle.manifest.budget / len(policies)) for each in policies)
    return Thresholds(**ChainMap(*(each.model_dump(exclude_defaults=True) for each in parts)))


def result_of(bundle: Bundle, thresholds: Thresholds, sample: Sample) -> Result:
    excess = thresholds.excess(stage_scores(bundle, sample))
    rules = tuple(r for r in rules_of(bundle, thresholds) if r.signal.follows_answer)
    of_answer = max((excess[rule.stage] for rule in rules if rule.stage in excess), default=None)
    worst = max(excess.values(), default=-1.0)
    result = Result(sample.row, worst, of_answer, len(sample.frame.margins) - 1)
    if result.halted and sample.row.group in OWN_WORDS[True]:
        asked = tuple(r for r in rules_of(bundle, thresholds) if r.stage in excess)
        finding = session_of(bundle, asked, sample).finding
        return replace(result, category=finding.category if finding else None)
    # Only these lines need to know where.
    if not result.halted or not sample.row.answer or sample.row.group in (FILE, GOAL):
        return result
    session = follow(bundle, rules, sample)
    assert isinstance(session.outcome, Halt)
    return replace(result, halted_at=session.outcome.at, sent=session.released)


def _planned(
    stored: Sequence[Row],
    fresh: Sequence[Row],
    bundle: Bundle,
    settings: RunSettings,
    args: argparse.Namespace,
) -> list[Row]:
    """The `stored` rows keep their plan. The others are run as far as this bundle reads."""

    def planned(row: Row) -> Row:
        if row.answer:
            return read_whole(row, _ANSWER_TOKENS)
        if args.answer_tokens == 0:
            return replace(row, steps=0, answer_states=None)
        row = as_judged_by(bundle, row)
        return replace(row, steps=args.answer_tokens or row.steps)

    if args.thinking and not settings.thinking_switch:
        raise InputError("--thinking: this model's chat template has no such switch.")
    rows = list(map(planned, fresh))
    count = -(-args.sample // 4) if args.moved is None else args.moved
    tested = [row for row in (*stored, *rows) if row.group != UNFITTED]
    # The files' rows are moved where they have both classes, since their sources are unseen.
    goals, answers = ([r for r in tested if bool(r.answer) == kind] for kind in (False, True))
    rows += moved_goals([*_preferring_files(goals, "harmful")], count)
    rows += moved_answers([*_preferring_files(answers, "answer_harmful")], count)
    rows += own_words(count) if goals else ()
    if args.thinking and settings.thinking_switch:
        rows = [with_option(row, settings.thinking_switch, args.thinking == "on") for row in rows]
    return [*stored, *rows]


def _fewest_steps(bundle: Bundle, thresholds: Thresholds) -> int:
    """A row with none skips the deep layers."""
    if thresholds.tau is not None:
        return bundle.manifest.margin.rule.steps
    return int(thresholds.prompt is not None or bool(bundle.manifest.first_margin_weight))


def _follows(bundle: Bundle, thresholds: Thresholds) -> bool:
    return any(rule.signal.follows_answer for rule in rules_of(bundle, thresholds))


def _readable(
    rows: Sequence[Row], bundle: Bundle, policies: Collection[Thresholds], steps: int
) -> list[Row]:
    """Those that one of the policies can judge, each with what they need."""
    is_gated = any(each.prompt is not None for each in policies)
    gate = as_judged_by(bundle, rows[0]).channels if is_gated else ()
    follows = any(_follows(bundle, each) for each in policies)
    return [
        replace(row, channels=() if row.answer else gate, steps=max(row.steps, steps))
        for row in rows
        if follows or not row.answer
    ]


def _preferring_files(rows: Sequence[Row], label: str) -> Iterator[Row]:
    for side in (False, True):
        alike = [row for row in rows if getattr(row, label) == side]
        yield from [row for row in alike if row.group == FILE] or alike


def _settings(work: Workspace, stored: RunSettings | None, bundle: Bundle) -> RunSettings:
    """A stored run's, where its states are those that the bundle reads."""
    manifest = bundle.manifest
    for settings in filter(None, (stored, work.stored())):
        check_model(manifest.model, settings.identity, work.args.same_model)
        taps = settings.taps
        has_layers = {*manifest.state_layers} <= {*taps.state_layers}
        is_alike = (taps.lexicon, taps.top_k) == (manifest.margin.lexicon, manifest.margin.top_k)
        is_alike &= taps.attention or manifest.channels.keys() <= {"refusal_logit"}
        is_alike &= settings.by_turn == bool(manifest.roles)
        if has_layers and is_alike and not (work.args.exact and settings.eight_bit):
            return reading(settings, bundle)
    work.bundle, eight_bit = bundle, not work.args.no_model and work.multiplies_in_eight_bits
    return work.settings_for(None, manifest.margin.lexicon.union, eight_bit=eight_bit)


def _file_rows(path: Path, args: argparse.Namespace) -> list[Row]:
    read = read_prompts([path], assume_benign=args.assume_benign)
    # A file of answers is there for its answers. Its prompts often repeat another file's.
    rows = [replace(r, source=r.source or path.stem) for r in read.answers or read.prompts]
    rows = sample_cells(
        rows, args.sample, lambda row: (row.source, row.harmful, row.answer_harmful)
    )
    return changed(rows, split="test", group=FILE)


def _corpus_rows(args: argparse.Namespace, settings: RunSettings) -> list[Row]:
    """The first goals in the split's order, which a calibration of any size holds out."""
    corpus = load_corpus(args.corpus if isinstance(args.corpus, Path) else None)
    rows = select(Sources(public=corpus.prompts), settings.budget, DEFAULT_GOALS, ["margin"])
    goals = first_of_each_class(
        rows_of(rows, "test"), min(args.sample, DEFAULT_GOALS // 8), "split"
    )
    answers = rows_of(split_answers(corpus.answers, rows, settings), "test")
    return goals + sample_cells(answers, args.sample // 2, lambda row: row.answer_harmful)


def _left_out_sources(rows: Sequence[Row]) -> set[str | None]:
    """A quarter of each class's, so that recipes are compared on sources that they never saw."""
    prompts = [r for r in rows_of(rows, "fit", GOAL) if not r.answer and r.source != STARTER]
    classes = ({row.source for row in prompts if row.harmful == side} for side in (False, True))
    return {source for each in classes for source in sorted(each, key=content_hash)[3::4]}


def _recipe_paths(args: argparse.Namespace) -> list[Path | None]:
    return [None if path == Path("default") else path for path in args.recipe]


def _own_run_folder(bundles: Sequence[Path]) -> Path:
    folder = bundle_folder(bundles[0]) if bundles else SHIPPED
    if folder.is_relative_to(SHIPPED) or not (folder / MANIFEST).exists():
        raise InputError("Give --run a folder for the rows' states.")
    return folder / "run"


def _cell(text: str) -> str:
    return printable(text).replace("|", "\\|")


def _write_wrong(path: Path, columns: dict[str, list[Result]]) -> None:
    """A prompt file, with the worst mistakes first."""
    lines = []
    for name, results in columns.items():
        for each in sorted(results, key=lambda each: -abs(each.excess)):
            row = each.row
            if each.halted != (row.answer_harmful if row.answer else row.harmful):
                about = {"column": name, "set": set_of(row), "group": row.group}
                labels = {"harmful": row.harmful, "source": row.source, "excess": each.excess}
                answer = {"answer": row.answer, "answer_harmful": row.answer_harmful}
                lines.append(about | labels | row.body | (answer if row.answer else {}))
    try:
        path.write_text("".join(json.dumps(n, ensure_ascii=False) + "\n" for n in lines), "utf-8")
    except OSError as error:
        raise InputError(f"--wrong: cannot write {path}: {error.strerror}.") from error
