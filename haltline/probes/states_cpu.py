"""`states.project` as one compiled loop, for a step so small that torch's calls would be most."""

from collections.abc import Sequence

import numba
import numpy as np
import torch

from haltline.probes.states import EPSILON, project
from haltline.schema import Floats

# Past this many products, torch's threads are faster.
_MOST_PRODUCTS = 1 << 24


# Sums may be reordered, and a NaN still spreads.
@numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")  # type: ignore[untyped-decorator]
def _project(layers: tuple[Floats, ...], weights: Floats) -> Floats:
    (tokens, size), heads = layers[0].shape, len(weights)
    out, scaled = np.empty((tokens, heads), np.float32), np.empty(weights.shape[1], np.float32)
    for token in range(tokens):
        for number, layer in enumerate(layers):
            row, part, squares = layer[token], scaled[number * size :], np.float32(0)
            for at in range(size):
                squares += row[at] * row[at]
            scale = np.float32(1 / np.sqrt(squares / size + EPSILON))
            for at in range(size):
                part[at] = row[at] * scale
        for head in range(heads):
            total = np.float32(0)
            for at in range(len(scaled)):
                total += scaled[at] * weights[head, at]
            out[token, head] = total
    return out


class CompiledProjection:
    def __init__(self, matrix: torch.Tensor) -> None:
        self._matrix, self._weights = matrix, np.ascontiguousarray(matrix.numpy().T)

    def __call__(self, hidden: Sequence[torch.Tensor]) -> torch.Tensor:
        tokens, size = shape = hidden[0].shape
        if tokens * self._weights.size > _MOST_PRODUCTS:
            return project(hidden, self._matrix)
        layers = tuple([np.ascontiguousarray(each.float().numpy()) for each in hidden])
        # The loop checks no bounds.
        if len(layers) * size != self._weights.shape[1] or any(e.shape != shape for e in layers):
            raise ValueError(f"{len(layers)} layers of {size} do not fit the weights.")
        return torch.from_numpy(_project(layers, self._weights))
