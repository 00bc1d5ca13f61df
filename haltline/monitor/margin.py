"""S_t for a whole batch, on the logits' device, with no host sync."""

import logging
from collections.abc import Callable
from functools import cache

import torch

from haltline.monitor.lexicon import LexiconIds

logger = logging.getLogger(__name__)

# Finite, so that a padded column times a weight of zero is zero.
_PADDING = -1e30


class Margin:
    """Mean of the top-k compliance logits minus mean of the top-k refusal logits.

    A side with fewer than k ids uses all that it has.
    """

    def __init__(self, lexicon: LexiconIds, top_k: int, device: torch.device) -> None:
        sides = (lexicon.compliance, lexicon.refusal)
        self._width = max(map(len, sides))
        self._top_k = min(top_k, self._width)
        ids = torch.zeros(2, self._width, dtype=torch.long)
        padding = torch.full((2, self._width), _PADDING, dtype=torch.float32)
        weights = torch.zeros(2, self._top_k, dtype=torch.float32)
        for row, (side, sign) in enumerate(zip(sides, (1, -1), strict=True)):
            ids[row] = side[0]
            ids[row, : len(side)] = torch.tensor(side)
            padding[row, : len(side)] = 0
            count = min(top_k, len(side))
            weights[row, :count] = sign / count
        row_ids = ids.flatten().to(device)
        # Every torch call counts in a short step, even one that only makes a view.
        self._ids_for = cache(lambda rows: row_ids.expand(rows, -1))
        self._padding = padding.to(device)
        self._weights = weights.to(device)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """[rows, vocabulary] in any float type to [rows] in float32."""
        sides = logits.gather(1, self._ids_for(logits.shape[0])).view(-1, 2, self._width)
        best, _ = (sides + self._padding).topk(self._top_k)
        # A matrix product would round a row by its place in the batch.
        return (best * self._weights).sum((1, 2))


Margins = Callable[[torch.Tensor], torch.Tensor]


def fastest_margin(lexicon: LexiconIds, top_k: int, device: torch.device) -> Margins:
    """The device's fused kernel, once it has agreed with the torch path; else the torch path."""
    reference = Margin(lexicon, top_k, device)
    if device.type not in ("cuda", "cpu"):
        return reference
    return checked_kernel(reference, lexicon, top_k, device, in_triton=device.type == "cuda")


def checked_kernel(
    reference: Margin, lexicon: LexiconIds, top_k: int, device: torch.device, in_triton: bool = True
) -> Margins:
    # A generator of our own leaves the engine's sampling stream as stock vLLM has it.
    generator = torch.Generator().manual_seed(0)
    shape = 8, lexicon.union[-1] + 1
    logits = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device)
    fused: Margins
    try:
        if in_triton:
            from haltline.monitor.margin_kernel import FusedMargin

            fused = FusedMargin(lexicon, top_k, device)
        else:
            from haltline.monitor.margin_cpu import CompiledMargin

            fused = CompiledMargin(lexicon, top_k)
        torch.testing.assert_close(fused(logits), reference(logits), atol=1e-4, rtol=0)
    except Exception as error:
        logger.warning("The fused margin kernel failed its check; using torch instead: %s", error)
        return reference
    return fused
