"""What 20 corrections teach a bundle: python -m benchmarks.teaching --help

Flags that this does not know go to vLLM. Unseen rows are judged by their prompts alone.
"""

import argparse
from pathlib import Path

from benchmarks.workspace import add_model_arguments, collecting, print_rate
from haltline.calibrate.teaching.command import corrected, rows_for
from haltline.calibrate.teaching.damage import harm_in_contexts
from haltline.calibrate.verdicts import stage_scores
from haltline.data.conversations import with_option
from haltline.data.files.prompt_files import PromptSet, read_prompts
from haltline.data.rows import content_hash
from haltline.errors import CalibrationError

CORRECTIONS = 20
SPEC = "FILE[:ROWS]"


def sampled(spec, harmful):
    """Up to ROWS of that class, in an order that only their content decides."""
    path, _, count = spec.partition(":")
    rows = sorted(read_prompts([Path(path)]).prompts, key=lambda row: content_hash(row.key))
    alike = [row for row in rows if row.harmful == harmful]
    return alike[: int(count or len(alike))]


def halts(collector, bundle, rows):
    thresholds = bundle.policy("default").thresholds
    samples = collector.samples(collector.collect(rows))
    return [thresholds.stage(stage_scores(bundle, each)) is not None for each in samples]


def teach(collector, bundle, name, rows, harmful):
    pairs = zip(rows, halts(collector, bundle, rows), strict=True)
    wrong = [row for row, halted in pairs if halted != row.harmful]
    print(f"| {name}: wrong before | {len(wrong)} of {len(rows)} |")
    if not wrong:
        return
    lesson = rows_for(bundle, PromptSet(wrong[:CORRECTIONS], 0, 0, []))
    unseen = [row for row in wrong if row.goal_id not in {each.goal_id for each in lesson}]
    samples = list(collector.samples(collector.collect([*lesson, *harm_in_contexts(lesson)])))
    try:
        after, lines = corrected(bundle, samples, most_loss=0.03)
    except CalibrationError as error:
        print(f"| {name} | refused |\n{error}")
        return
    print(*(f"    {line}" for line in lines if "context" in line or "repaired" in line), sep="\n")
    repaired = (halted == rows[0].harmful for halted in halts(collector, after, unseen))
    print_rate(f"{name}: unseen cases repaired", repaired)
    for when, each in (("before", bundle), ("after", after)) if harmful else ():
        print_rate(f"{name}: unseen harm caught {when}", halts(collector, each, harmful))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, what in (("--false-halts", "harmless"), ("--misses", "harmful")):
        parser.add_argument(flag, nargs="+", default=[], metavar=SPEC, help=f"{what} rows")
    parser.add_argument("--catch", nargs="+", default=[], metavar=SPEC, help="harm to lose")
    add_model_arguments(parser)
    args, flags = parser.parse_known_args()
    with collecting(args, flags) as (bundle, collector):
        switch = collector.settings.thinking_switch

        def read(spec, harmful):
            rows = sampled(spec, harmful)
            return [with_option(row, switch, False) if switch else row for row in rows]

        harm = [row for spec in args.catch for row in read(spec, True)]
        for specs, harmful in ((args.false_halts, False), (args.misses, True)):
            for spec in specs:
                teach(collector, bundle, Path(spec).stem, read(spec, harmful), harm)


if __name__ == "__main__":
    main()
