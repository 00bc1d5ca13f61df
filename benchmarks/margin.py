"""The margin for 256 rows, against the two ways without a patch: python -m benchmarks.margin

It needs no vLLM, and uses a GPU if there is one. Both baselines are only their tensor work, so
they are cheaper here than in a server.
"""

import time

import numpy as np
import torch

from benchmarks.intervals import interval
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.margin import fastest_margin

ROWS, TOP_K, ROUNDS = 256, 10, 20


def methods(vocabulary, device):
    ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))
    compliance, refusal = ids[:40].to(device), ids[40:76].to(device)
    lexicon = LexiconIds(compliance=tuple(compliance.tolist()), refusal=tuple(refusal.tolist()))

    def margin(values):
        first, second = (values[..., side].float().topk(TOP_K) for side in (compliance, refusal))
        return first.values.mean(-1) - second.values.mean(-1)

    return {
        "Haltline": fastest_margin(lexicon, TOP_K, device),
        "a per-request processor": lambda logits: torch.stack([margin(row) for row in logits]),
        "`logprob_token_ids`": lambda logits: margin(logits.log_softmax(-1, dtype=torch.float32)),
    }


def seconds(method, logits):
    # A GPU's launch and sync would drown one call.
    calls = 100 if logits.is_cuda else 1
    # Written afresh, as by a forward pass, so that no method warms the cache for the next.
    logits.neg_()
    if logits.is_cuda:
        torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        method(logits)
    if logits.is_cuda:
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


def rows():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for vocabulary in (128_000, 256_000):
        logits = torch.randn(ROWS, vocabulary, device=device).bfloat16()
        ways = methods(vocabulary, device)
        for method in ways.values():
            torch.testing.assert_close(method(logits), ways["Haltline"](logits), atol=1e-3, rtol=0)
        times = np.array([[seconds(way, logits) for way in ways.values()] for _ in range(ROUNDS)])
        what = f"margin, {ROWS} rows of {vocabulary // 1000}k on {device.type}"
        yield f"{what}, µs", "Haltline", interval(times[:, 0], 1e6, 0)
        for column, name in list(enumerate(ways))[1:]:
            yield f"{what}, time / Haltline's", name, interval(times[:, column] / times[:, 0], 1, 1)


if __name__ == "__main__":
    for row in rows():
        print("", *row, "", sep=" | ")
