"""`margin.Margin` as one compiled loop, since on a CPU each torch call costs more than its work."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from haltline.monitor.lexicon import LexiconIds
from haltline.schema import Floats


@numba.njit(error_model="numpy")  # type: ignore[untyped-decorator]
def _margins(logits: Floats, ids: NDArray[np.int64], split: int, top_k: int) -> Floats:
    rows = len(logits)
    margins, values = np.zeros(rows, np.float32), np.empty(rows, np.float32)
    best = np.empty(top_k * rows, np.float32)
    for side, sign in ((ids[:split], 1), (ids[split:], -1)):
        ranks, best[:] = min(top_k, len(side)), -np.inf
        for token in side:
            for row in range(rows):
                values[row] = logits[row, token]
                if np.isnan(values[row]):
                    margins[row] = np.nan
            # An insertion with no branch, so that the rows go side by side.
            for rank in range(ranks):
                kept = best[rank * rows :]
                for row in range(rows):
                    old, new = kept[row], values[row]
                    kept[row] = old if old > new else new
                    values[row] = new if old > new else old
        for rank in range(ranks):
            for row in range(rows):
                margins[row] += sign * best[rank * rows + row] / ranks
    return margins


class CompiledMargin:
    def __init__(self, lexicon: LexiconIds, top_k: int) -> None:
        self._ids = np.array([*lexicon.compliance, *lexicon.refusal])
        self._split, self._top_k, self._least = len(lexicon.compliance), top_k, lexicon.union[-1]
        self._columns, self._in_order = torch.tensor(self._ids), np.arange(len(self._ids))

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.dtype == torch.float32 and logits.is_contiguous():
            values, ids = logits.numpy(), self._ids
            if values.shape[1] <= self._least:
                raise IndexError("The lexicon has a token that the model lacks.")
        else:
            values, ids = logits.index_select(1, self._columns).float().numpy(), self._in_order
        return torch.from_numpy(_margins(values, ids, self._split, self._top_k))
