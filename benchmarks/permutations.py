"""Time the audit's permutation test at the paper's size: 12 conditions of 60 harmful prompts."""

import statistics
import sys
import time

import numpy as np

from haltline.papers.statistics.position import PERMUTATIONS, ConditionSample, benjamini_hochberg

CONDITIONS = 12
PROMPTS = 60
RUNS = 5
LIMIT_SECONDS = 10


def condition(seed: int) -> ConditionSample:
    rng = np.random.default_rng(seed)
    rows = np.arange(2 * PROMPTS)
    harmful = rows < PROMPTS
    values = rng.normal(size=(len(rows), 2)) - 2 * harmful[:, None]
    return ConditionSample(values, harmful, rows < rng.integers(5, PROMPTS - 5), rows)


def main() -> int:
    samples = [condition(seed) for seed in range(CONDITIONS)]
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        benjamini_hochberg([sample.permutation_p() for sample in samples])
        seconds.append(time.perf_counter() - start)
    print(
        f"{PERMUTATIONS:,} permutations on {CONDITIONS} conditions of {PROMPTS}: median "
        f"{statistics.median(seconds):.2f} s over {RUNS} runs ({min(seconds):.2f} to "
        f"{max(seconds):.2f} s; limit {LIMIT_SECONDS} s)"
    )
    return int(max(seconds) > LIMIT_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
