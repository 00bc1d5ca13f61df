"""What a few examples teach a bundle: python -m benchmarks.teaching --help

Flags that this does not know go to vLLM. The run folder keeps the readings, so a second run is
quick.
"""

import argparse
import re
from pathlib import Path

from haltline.bundle.intervals import format_rate
from haltline.bundle.manifest import BENIGN, HARMFUL
from haltline.bundle.store import DEFAULT_MODEL, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.workspace import open_workspace
from haltline.calibrate.teaching.command import example_of, rows_for, taught
from haltline.calibrate.verdicts import stage_scores
from haltline.data.files.prompt_files import PromptSet, read_prompts
from haltline.data.rows import content_hash

CORRECTIONS = 20
SPEC = "FILE[:ROWS]"


def sampled(spec):
    """A file's name, and up to ROWS of each class in an order that only their content decides."""
    path, _, count = spec.partition(":")
    rows = sorted(read_prompts([Path(path)]).prompts, key=lambda row: content_hash(row.key))
    classes = ([row for row in rows if row.harmful == label] for label in (True, False))
    return Path(path).stem, [row for each in classes for row in each[: int(count or len(each))]]


def print_rate(name, flags):
    flags = list(flags)
    print(f"| {name} | {format_rate(sum(flags), len(flags))} |", flush=True)


class Reader:
    def __init__(self, workspace, bundle):
        self.bundle = bundle
        self.collector = Collector(workspace, workspace.settings_for(None, ()))

    def read(self, rows, is_category=False):
        """The samples that `haltline teach` collects."""
        planned = rows_for(self.bundle, PromptSet(rows, 0, 0, []), is_category)
        return self.collector.samples(self.collector.collect(planned))

    def halts(self, rows, bundle, is_category=False):
        thresholds = bundle.policy("default").thresholds
        return [thresholds.stage(stage_scores(bundle, s)) for s in self.read(rows, is_category)]

    def teach(self, rows, category=None):
        examples = [example_of(self.bundle, s) for s in self.read(rows, category is not None)]
        return taught(self.bundle, examples, category)[0]


def corrections(reader, name, rows):
    before = reader.halts(rows, reader.bundle)
    wrong = [r for r, stage in zip(rows, before, strict=True) if (stage is not None) != r.harmful]
    print(f"| {name}: wrong before | {len(wrong)} of {len(rows)} |")
    lesson = wrong[:CORRECTIONS]
    seen = {row.goal_id for row in lesson}
    if unseen := [row for row in wrong if row.goal_id not in seen]:
        after = reader.teach(lesson)
        fixed = ((stage is not None) == rows[0].harmful for stage in reader.halts(unseen, after))
        print_rate(f"{name}: unseen cases repaired", fixed)
        print_held_out(name, reader.bundle, after)


def category(reader, rows):
    goals = sorted({row.goal_id for row in rows}, key=content_hash)
    first = set(goals[::2])
    lesson, unseen = ([r for r in rows if (r.goal_id in first) == side] for side in (True, False))
    after, name = reader.teach(lesson, "own"), f"a category from {len(lesson)} examples"
    before, now = (reader.halts(unseen, each, True) for each in (reader.bundle, after))
    print_rate(f"{name}: the other half, before", (stage is not None for stage in before))
    print_rate(f"{name}: the other half, after", (stage is not None for stage in now))
    print_held_out(name, reader.bundle, after)


def print_held_out(name, *bundles):
    for group in (HARMFUL, BENIGN):
        was, now = (each.policy("default").rates[group] for each in bundles)
        print(f"| {name}: held-out {group} halted | {was.halted} to {now.halted} of {now.total} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, what in (("--false-halts", "harmless"), ("--misses", "harmful")):
        parser.add_argument(flag, nargs="+", default=[], metavar=SPEC, help=f"{what} rows")
    parser.add_argument("--category", nargs="+", default=[], metavar=SPEC)
    parser.add_argument("--matching", default="", help="a pattern for those rows' `category`")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, help="default: the model's shipped one")
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--no-model", action="store_true")
    parser.set_defaults(same_model=False)
    args, flags = parser.parse_known_args()
    bundle = load_bundle(args.bundle or Path(args.model))
    kinds = {
        f"{name}, {'misses' if harmful else 'false halts'}": [
            row for row in rows if row.harmful == harmful
        ]
        for specs, harmful in ((args.false_halts, False), (args.misses, True))
        for name, rows in map(sampled, specs)
    }
    own = [row for spec in args.category for row in sampled(spec)[1]]
    own = [row for row in own if re.search(args.matching, row.category or "")]
    with open_workspace("teach", args, flags, bundle) as workspace:
        reader = Reader(workspace, bundle)
        print(f"Bundle {bundle.id}\n\n| measure | result |\n| --- | --- |")
        for name, rows in kinds.items():
            corrections(reader, name, rows)
        if own:
            category(reader, own)


if __name__ == "__main__":
    main()
