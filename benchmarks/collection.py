"""How fast rows that need no generation are collected: python -m benchmarks.collection --help

Each way starts an engine of its own. Flags that this does not know go to vLLM. Eight bits need
`--dtype float32`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.intervals import interval
from haltline.bundle.store import DEFAULT_MODEL, load_bundle
from haltline.calibrate.collect.collector import Collector
from haltline.calibrate.collect.workspace import open_workspace
from haltline.calibrate.plan import switched
from haltline.calibrate.verdicts import stage_scores
from haltline.data.corpus import load_corpus
from haltline.data.rows import changed, rows_of
from haltline.data.selection import Sources, select
from haltline.data.splits import shuffled

# Steps, eight bits, and vLLM's flags. With a step, a row runs through every layer.
WAYS = {
    "as served": (1, False, ["--block-size", "128", "--max-num-batched-tokens", "2048"]),
    "skipping layers, sharing prefixes": (0, False, []),
    "and in eight bits": (0, True, []),
}


def measure(way, rows, bundle, args, flags):
    """Each round's tokens a second, and each row's fused score without the part of S_0."""
    steps, eight_bit, own_flags = WAYS[way]
    with tempfile.TemporaryDirectory() as folder:
        args.run = Path(folder)
        with open_workspace("benchmark", args, [*flags, *own_flags], bundle) as workspace:
            settings = workspace.settings_for(None, (), eight_bit=eight_bit)
            collector, speeds = Collector(workspace, settings), []
            rows = changed((switched(row, settings) for row in rows), steps=steps)
            # Starts the engine.
            kept = collector.collect(rows[:1])
            for number in range(args.rounds):
                began = time.monotonic()
                part = collector.collect(rows[1:][number :: args.rounds])
                seconds, kept = time.monotonic() - began, kept + part
                tokens = sum(each.frame.prompt_tokens for each in collector.samples(part))
                speeds.append(tokens / seconds)
            bundle = bundle.with_manifest(first_margin_weight=0)
            return speeds, np.array(
                [stage_scores(bundle, s)["fused"] for s in collector.samples(kept)]
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with a shipped bundle")
    parser.add_argument("--corpus", type=Path, help="a mirror; default: download it")
    parser.add_argument("--rows", type=int, default=120, help="of a calibration's, in all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.set_defaults(no_model=False, same_model=False)
    args, flags = parser.parse_known_args()
    bundle, corpus = load_bundle(Path(args.model)), load_corpus(args.corpus)
    planned = select(Sources((), corpus.prompts, corpus.frames), 0.01, 1000, ["default"])
    single = (row for row in rows_of(planned, "fit") if len(row.user_turns) == 1)
    rows = list({row.goal_id: row for row in shuffled(single, "speed")}.values())[: args.rows + 1]

    lines, first = [], None
    for way in args.ways:
        speeds, scores = measure(way, rows, bundle, args, flags)
        first = scores if first is None else first
        moved = scores - first
        errors = f"{moved.mean():+.3f}, {moved.std():.3f}, {np.abs(moved).max():.3f}"
        lines.append(f"| {way} | {interval(speeds, digits=0)} | {errors} |")
    print(f"{len(first)} rows, whose scores have a standard deviation of {first.std():.2f}.\n")
    print("| way | tokens a second | change in the score: mean, deviation, largest |")
    print("| --- | --- | --- |", *lines, sep="\n")


if __name__ == "__main__":
    main()
