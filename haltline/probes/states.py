"""Hidden states of a few layers, scaled and projected."""

from collections.abc import Sequence

import torch
from torch.nn.functional import rms_norm

LAST_LAYER_ONLY = (
    "vLLM hands over only the last layer's hidden states of this model, so the fused readout "
    "reads one layer and not four, and is likely to catch less."
)

_DEPTHS = (0.375, 0.5, 0.625, 0.75)
_EPSILON = 1e-6
# Keeps the temporaries of a long prefill far below the forward pass's, which vLLM has profiled.
_TOKENS_AT_ONCE = 256


def state_layers(layer_count: int) -> tuple[int, ...]:
    return tuple(sorted({max(1, round(depth * layer_count)) for depth in _DEPTHS}))


def project(hidden: Sequence[torch.Tensor], projection: torch.Tensor | None) -> torch.Tensor:
    """Layers of [tokens, hidden] to [tokens, heads]; with no projection, side by side.

    Each layer is scaled to a root mean square of 1, or a few positions' huge activations would
    drown the rest.
    """
    tokens, size = hidden[0].shape
    if tokens > _TOKENS_AT_ONCE:
        parts = zip(*(torch.split(layer, _TOKENS_AT_ONCE) for layer in hidden), strict=True)
        return torch.cat([project(part, projection) for part in parts])
    states = rms_norm(torch.stack(list(hidden), 1).float(), (size,), eps=_EPSILON).flatten(1)
    return states if projection is None else states @ projection
