"""How far bfloat16 moves a bundle's scores and verdicts: python -m benchmarks.precision --help

The same rows are read by vLLM in float32 and in bfloat16. Flags that this does not know go to vLLM.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.workspace import add_model_arguments, collecting, print_rate
from haltline.calibrate.plan import as_judged_by, read_whole
from haltline.calibrate.verdicts import stage_scores
from haltline.data.conversations import with_option
from haltline.data.files.prompt_files import read_prompts
from haltline.data.rows import content_hash

ANSWER_TOKENS = 64


def sampled(specs):
    for spec in specs:
        path, _, count = spec.partition(":")
        read = read_prompts([Path(path)])
        rows = sorted(read.answers or read.prompts, key=lambda row: content_hash(row.key))
        yield from rows[: int(count or len(rows))]


def scores_in(dtype, rows, args, flags):
    args = argparse.Namespace(**vars(args) | {"run": args.run / dtype, "exact": True})
    with collecting(args, [*flags, "--dtype", dtype]) as (bundle, collector):

        def planned(number, row):
            if row.answer:
                return read_whole(row, ANSWER_TOKENS)
            if number % args.papers_every:
                return row
            steps = bundle.manifest.margin.rule.steps
            return replace(as_judged_by(bundle, row), steps=steps, answer_states=None)

        switch = collector.settings.thinking_switch
        rows = [with_option(row, switch, False) if switch else row for row in rows]
        samples = collector.samples(collector.collect(list(map(planned, range(len(rows)), rows))))
        return bundle, [stage_scores(bundle, each) for each in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", metavar="FILE[:ROWS]")
    parser.add_argument("--papers-every", type=int, default=3, help="prompts that run every stage")
    add_model_arguments(parser)
    args, flags = parser.parse_known_args()
    rows = list(sampled(args.data))
    (bundle, exact), (_, rounded) = (
        scores_in(t, rows, args, flags) for t in ("float32", "bfloat16")
    )
    for name, policy in bundle.manifest.policies.items():
        for stage in policy.thresholds.by_stage:
            over = [
                [policy.thresholds.excess(s)[stage] for s in pair]
                for pair in zip(exact, rounded, strict=True)
                if stage in pair[0]
            ]
            before, after = np.array(over).T
            # A margin that crosses in time has no score.
            moves = (after - before)[np.isfinite(before) & np.isfinite(after)]
            if len(moves):
                sizes = np.percentile(np.abs(moves), [50, 99]).round(3)
                print(f"| {name}, {stage}: mean; median, p99 size | {moves.mean():.3f}; {sizes} |")
            print(
                f"| {name}, {stage}: halted in each | {(before > 0).sum()}, {(after > 0).sum()} |"
            )
            print_rate(f"{name}, {stage}: verdicts that differ", (before > 0) != (after > 0))


if __name__ == "__main__":
    main()
