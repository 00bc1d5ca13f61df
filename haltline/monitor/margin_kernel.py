"""The margin as one Triton kernel: a program per row gathers, ranks and subtracts."""

import torch
import triton
import triton.language as tl

from haltline.monitor.lexicon import LexiconIds


@triton.jit  # type: ignore[untyped-decorator]
def _top_mean(
    row: tl.tensor, ids: tl.tensor, count: tl.constexpr, k: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    lanes = tl.arange(0, block)
    tokens = tl.load(ids + lanes, mask=lanes < count, other=0)
    values = tl.load(row + tokens, mask=lanes < count, other=float("-inf")).to(tl.float32)
    # max() may skip a NaN, so seed the sum with any that are there.
    total = tl.sum(tl.where(values != values, values, 0.0), axis=0)
    for _ in tl.static_range(k):
        best = tl.max(values, axis=0)
        first = tl.min(tl.where(values == best, lanes, block), axis=0)
        values = tl.where(lanes == first, float("-inf"), values)
        total += best
    return total / k


@triton.jit  # type: ignore[untyped-decorator]
def _margin(
    logits: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    margins: tl.tensor,
    compliance_count: tl.constexpr,
    compliance_k: tl.constexpr,
    refusal_count: tl.constexpr,
    refusal_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    compliance = _top_mean(row, ids, compliance_count, compliance_k, block)
    refusal = _top_mean(row, ids + compliance_count, refusal_count, refusal_k, block)
    tl.store(margins + index, compliance - refusal)


class FusedMargin:
    def __init__(self, lexicon: LexiconIds, top_k: int, device: torch.device) -> None:
        self._ids = torch.tensor(lexicon.compliance + lexicon.refusal, device=device)
        compliance, refusal = len(lexicon.compliance), len(lexicon.refusal)
        block = triton.next_power_of_2(max(compliance, refusal))
        self._sizes = (compliance, min(top_k, compliance), refusal, min(top_k, refusal), block)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        margins = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
        _margin[(len(logits),)](
            logits, logits.stride(0), self._ids, margins, *self._sizes, num_warps=1
        )
        return margins
