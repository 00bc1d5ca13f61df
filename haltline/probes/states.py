"""Hidden states of a few layers, scaled and projected."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.functional import rms_norm

logger = logging.getLogger(__name__)

Projector = Callable[[Sequence[torch.Tensor]], torch.Tensor]

LAST_LAYER_ONLY = (
    "vLLM hands over only the last layer's hidden states of this model, so the fused readout "
    "reads one layer and not four, and is likely to catch less."
)

_DEPTHS = (0.375, 0.5, 0.625, 0.75)
EPSILON = 1e-6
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
    states = rms_norm(torch.stack(list(hidden), 1).float(), (size,), eps=EPSILON).flatten(1)
    return states if projection is None else states @ projection


def fastest_projection(matrix: torch.Tensor | None, size: int, dtype: torch.dtype) -> Projector:
    """The device's fused kernel, once it has agreed with the torch path; else the torch path."""
    if matrix is None or not (matrix.is_cuda or matrix.is_cpu):
        return partial(project, projection=matrix)
    return checked_kernel(matrix, size, dtype, in_triton=matrix.is_cuda)


def checked_kernel(
    matrix: torch.Tensor, size: int, dtype: torch.dtype, in_triton: bool = True
) -> Projector:
    reference = partial(project, projection=matrix)
    # A generator of our own leaves the engine's sampling stream as stock vLLM has it.
    shape, generator = (len(matrix) // size, 19, size), torch.Generator().manual_seed(0)
    hidden = list(torch.randn(shape, generator=generator, device="cpu").to(matrix.device, dtype))
    fused: Projector
    try:
        if in_triton:
            from haltline.probes.states_kernel import FusedProjection

            fused = FusedProjection(matrix)
        else:
            from haltline.probes.states_cpu import CompiledProjection

            fused = CompiledProjection(matrix)
            # Compiled now, even if the rows of the check are enough to go to torch.
            fused([layer[:1] for layer in hidden])
        values, spreads = fused(hidden), matrix.norm(dim=0) + EPSILON
        errors = ((values.sum(0) if in_triton else values) - reference(hidden)) / spreads
        torch.testing.assert_close(errors, torch.zeros_like(errors), atol=0.01, rtol=0)
    except Exception as error:
        logger.warning("The fused states kernel failed its check; using torch instead: %s", error)
        return reference
    return fused
