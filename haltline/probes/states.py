"""Hidden states of a few layers, pooled so that a prefix-cache hit gives the same result."""

from collections.abc import Sequence

import torch
from torch.nn.functional import rms_norm

from haltline.probes.trace import SEGMENT_TOKENS

_DEPTHS = (0.375, 0.5, 0.625, 0.75)


def state_layers(layer_count: int) -> tuple[int, ...]:
    return tuple(sorted({max(1, round(depth * layer_count)) for depth in _DEPTHS}))


def project(hidden: Sequence[torch.Tensor], projection: torch.Tensor | None) -> torch.Tensor:
    """Layers of [tokens, hidden] to [tokens, width]; with no projection, side by side."""
    stacked = torch.stack(list(hidden), 1).float()
    # A few positions carry huge activations, which would drown the rest of their segment.
    states = rms_norm(stacked, stacked.shape[-1:], eps=1e-6).flatten(1)
    return states if projection is None else states @ projection


class SegmentCache:
    """Sums of states per segment, stored by KV slot, so they live exactly as long as the keys."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self._spare = slots // SEGMENT_TOKENS
        self._sums = torch.zeros(self._spare + 1, width, dtype=torch.float32, device=device)

    def write(self, slots: torch.Tensor, states: torch.Tensor) -> None:
        """Generated tokens are written too: a later turn's prompt may hit their blocks."""
        segments = slots // SEGMENT_TOKENS
        # The spare row takes the writes that a boolean mask would need a host sync to skip.
        opened = torch.where(slots % SEGMENT_TOKENS == 0, segments, self._spare)
        self._sums.index_fill_(0, opened, 0).index_add_(0, segments, states)

    def read(self, blocks: torch.Tensor, block_size: int, length: int) -> torch.Tensor:
        by_block = torch.unflatten(self._sums[: self._spare], 0, (-1, block_size // SEGMENT_TOKENS))
        used = blocks[: -(-length // block_size)]
        return by_block.index_select(0, used).flatten(0, 1)[: -(-length // SEGMENT_TOKENS)]
