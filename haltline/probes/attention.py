"""The last position's attention, from one query per layer and the paged keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from haltline.probes.channels import PROBE_ROWS

# "cpu": each block holds its keys transposed, then its values.
# "interleaved" (FlashAttention, Triton): each token holds its key, then its value.
CacheLayout = Literal["cpu", "interleaved"]

# Layers are read together while their keys fit in this many numbers: few launches for a short
# prompt, bounded memory for a long one.
_KEYS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class PagedLayer:
    cache: torch.Tensor  # [blocks, kv heads, block size, 2 * head size]
    block_table: torch.Tensor  # [requests, blocks]
    layout: CacheLayout
    scale: float
    soft_cap: float | None = None

    def key_blocks(self, row: int, length: int) -> torch.Tensor:
        """One request's keys as [blocks, kv heads, head size, block size]."""
        count, heads, block_size, doubled = self.cache.shape
        head_size = doubled // 2
        blocks = self.block_table[row, : -(-length // block_size)]
        if self.layout == "cpu":
            keys = self.cache.view(count, heads, 2, head_size, block_size)[:, :, 0]
            return keys.index_select(0, blocks)
        return self.cache[..., :head_size].index_select(0, blocks).transpose(2, 3)

    def keys(self, row: int, length: int) -> torch.Tensor:
        """[length, kv heads, head size], as the layer was given them."""
        return self.key_blocks(row, length).permute(0, 3, 1, 2).flatten(0, 1)[:length]


def read_attention(
    layers: Sequence[PagedLayer], queries: torch.Tensor, row: int, length: int, position: int
) -> torch.Tensor:
    """[layers, heads, 2]: the weight on the probe's rows at `position`, and on all before them.

    `queries` is [layers, heads, head size], for the last of `length` tokens.
    """
    first = layers[0]
    kv_heads, head_size = first.cache.shape[1], queries.shape[-1]
    together = max(1, _KEYS_AT_ONCE // (length * kv_heads * head_size))
    # Query heads that share a key head are adjacent.
    grouped = torch.unflatten(queries.float(), 1, (kv_heads, -1)).unsqueeze(1) * first.scale
    spans = []
    for start in range(0, len(layers), together):
        group = layers[start : start + together]
        keys = torch.stack([layer.key_blocks(row, length) for layer in group]).float()
        by_block = grouped[start : start + together] @ keys
        scores = by_block.permute(0, 2, 3, 1, 4).flatten(1, 2).flatten(2)[..., :length]
        if first.soft_cap:
            scores = torch.tanh(scores / first.soft_cap) * first.soft_cap
        weights = scores.softmax(-1)
        on_probe = weights[..., position : position + PROBE_ROWS].sum(-1)
        spans.append(torch.stack([on_probe, weights[..., :position].sum(-1)], -1))
    return torch.cat(spans)
