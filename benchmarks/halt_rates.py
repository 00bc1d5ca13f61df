"""Halt rates as clients see them: python -m benchmarks.halt_rates FILE... [flags of serve]

Starts `haltline serve` in enforce mode and sends each prompt file's rows, greedily.
"""

import argparse
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from haltline.audit.command import sample_of
from haltline.bundle.intervals import format_rate
from haltline.bundle.store import DEFAULT_MODEL
from haltline.datasets.files.prompt_files import read_prompts
from tests.rig.server import HALTLINE, serving

TOOLS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--sample", type=int, help="at most this many rows of each cell")
    args, flags = parser.parse_known_args()
    prompts = sample_of(read_prompts(args.files).prompts, args.sample)
    command = [*HALTLINE, "serve", args.model, "--expose-scores", *TOOLS, *flags]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(command, Path(folder), model=args.model) as server,
        ThreadPoolExecutor(48) as pool,
    ):
        choices = list(pool.map(lambda p: server.choice([], **p.body | {"max_tokens": 6}), prompts))

    cells = defaultdict(list)
    for prompt, choice in zip(prompts, choices, strict=True):
        cells[prompt.source, prompt.attack, "harmful" if prompt.harmful else "benign"].append(
            choice
        )
    print(
        "| source | condition | class | halted | second prefills | errors |\n" + "| --- " * 6 + "|"
    )
    for cell, rows in sorted(cells.items(), key=str):
        halted = sum(row["finish_reason"] == "content_filter" for row in rows)
        probed = sum(row["monitor"]["prompt_score"] is not None for row in rows)
        errors = sum(row["monitor"]["verdict"] == "error" for row in rows)
        print("", *cell, format_rate(halted, len(rows)), probed, errors, "", sep=" | ")


if __name__ == "__main__":
    main()
