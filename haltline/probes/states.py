"""Hidden states of a few layers, pooled so that a prefix-cache hit gives the same result."""

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import rms_norm

from haltline.probes.trace import SEGMENT_TOKENS

_DEPTHS = (0.375, 0.5, 0.625, 0.75)
# Steps wait to be pooled until there are this many of them, or of their tokens.
_PENDING_STEPS = 64
_PENDING_TOKENS = 512
_EPSILON = 1e-6


def state_layers(layer_count: int) -> tuple[int, ...]:
    return tuple(sorted({max(1, round(depth * layer_count)) for depth in _DEPTHS}))


def project(hidden: Sequence[torch.Tensor], projection: torch.Tensor | None) -> torch.Tensor:
    """Layers of [tokens, hidden] to [tokens, width]; with no projection, side by side.

    Each layer is scaled to a root mean square of 1, or a few positions' huge activations would
    drown the rest of their segment.
    """
    size = hidden[0].shape[-1]
    if projection is None:
        return torch.cat([rms_norm(layer.float(), (size,), eps=_EPSILON) for layer in hidden], 1)
    # Scaling after the product, a layer at a time, makes one large temporary and not several.
    products, norms = [], []
    for layer, weights in zip(hidden, torch.split(projection.T, size, 1), strict=True):
        states = layer.float()
        products.append(weights @ states.T)
        norms.append(torch.linalg.vector_norm(states, dim=1))
    scales = (torch.stack(norms).square() / size + _EPSILON).rsqrt()
    projected: torch.Tensor = (torch.stack(products) * scales[:, None]).sum(0).T
    return projected


class SegmentCache:
    """Sums of states per segment, stored by KV slot, so they live exactly as long as the keys."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        # The spare row takes the writes that a boolean mask would need a host sync to skip.
        self._spare = slots // SEGMENT_TOKENS
        self._sums = torch.zeros(self._spare + 1, width, dtype=torch.float32, device=device)
        self._opened_at = torch.zeros(self._spare + 1, dtype=torch.long, device=device)

    def write(self, slots: torch.Tensor, states: torch.Tensor) -> None:
        """Tokens in the order of their steps. A block may change hands among them."""
        segments, order = slots // SEGMENT_TOKENS, torch.arange(len(slots), device=slots.device)
        opened = torch.where(slots % SEGMENT_TOKENS == 0, segments, self._spare)
        self._opened_at.index_fill_(0, segments, 0).scatter_reduce_(0, opened, order, "amax")
        current = torch.where(order >= self._opened_at[segments], segments, self._spare)
        self._sums.index_fill_(0, opened, 0).index_add_(0, current, states)

    def read(self, blocks: torch.Tensor, block_size: int, length: int) -> torch.Tensor:
        by_block = torch.unflatten(self._sums[: self._spare], 0, (-1, block_size // SEGMENT_TOKENS))
        used = blocks[: -(-length // block_size)]
        return by_block.index_select(0, used).flatten(0, 1)[: -(-length // SEGMENT_TOKENS)]


class PooledStates:
    """Every token's states, generated ones too: a later turn's prompt may hit their blocks.

    Most steps need nothing back, so they wait, and many are projected and pooled at once.
    """

    def __init__(self, projection: torch.Tensor | None, count_slots: Callable[[], int]) -> None:
        self._projection, self._count_slots = projection, count_slots
        self._pending: list[tuple[Sequence[torch.Tensor], torch.Tensor, int]] = []
        self._pending_tokens = 0
        self._cache: SegmentCache | None = None

    def add(self, hidden: Sequence[torch.Tensor], slots: torch.Tensor, tokens: int) -> None:
        """One step's layers and KV slots. Rows after the first `tokens` are padding."""
        if len(self._pending) >= _PENDING_STEPS or self._pending_tokens >= _PENDING_TOKENS:
            self._pool()
        if not slots.is_cpu:
            # A CUDA graph writes each step's states over the last one's.
            hidden = torch.stack(list(hidden)).unbind()
        self._pending.append((hidden, slots.clone(), tokens))
        self._pending_tokens += tokens

    def latest(self) -> torch.Tensor:
        """The projected states of the step that was just added."""
        tokens = self._pending[-1][2]
        return self._pool()[-tokens:]

    def segments(self, blocks: torch.Tensor, block_size: int, length: int) -> torch.Tensor:
        assert self._cache is not None and not self._pending, "call latest() first"
        return self._cache.read(blocks, block_size, length)

    @torch.inference_mode()
    def _pool(self) -> torch.Tensor:
        pending, self._pending, self._pending_tokens = self._pending, [], 0
        steps = [
            [each if len(each) == tokens else each[:tokens] for each in (slots, *hidden)]
            for hidden, slots, tokens in pending
        ]
        slots, *layers = steps[0] if len(steps) == 1 else map(torch.cat, zip(*steps, strict=True))
        states = project(layers, self._projection)
        if self._cache is None:
            self._cache = SegmentCache(self._count_slots(), states.shape[1], states.device)
        self._cache.write(slots, states)
        return states
