"""Each token's projected states, kept on the host so that a prefix-cache hit can be scored.

They are found by vLLM's block hashes, so they need no attention backend. A hit is cut short at
the first block that has none, and the rest is computed again.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from haltline.schema import Floats

# Only raw states, as calibration reads them, come near this.
_MOST_BYTES = 1 << 29


@dataclass(slots=True)
class TokenStates:
    """One request's, in blocks that it may share. A row is NaN until it has been measured."""

    blocks: list[Floats] = field(default_factory=list)
    # How many of them the cache has had; None once a read has failed.
    offered: int | None = 0


class StateCache:
    def __init__(self, block_tokens: int, cached_tokens: float) -> None:
        self._block_tokens, self._cached_tokens = block_tokens, cached_tokens
        self._blocks: OrderedDict[bytes, Floats] = OrderedDict()
        # Known from the first step that is measured.
        self.width = 0

    def write(self, states: TokenStates, start: int, rows: Floats) -> None:
        size, self.width = self._block_tokens, rows.shape[1]
        self._grow(states, start + len(rows))
        while len(rows):
            block, place = divmod(start, size)
            states.blocks[block][place : place + len(rows)] = rows[: size - place]
            start, rows = start + size - place, rows[size - place :]

    def read(self, states: TokenStates, tokens: int) -> Floats:
        self._grow(states, tokens)
        return np.concatenate(states.blocks)[:tokens]

    def lend(self, states: TokenStates, hashes: Sequence[bytes]) -> int:
        """Give a request the blocks that are known of its start; returns their tokens."""
        known = []
        for name in hashes:
            if (block := self._blocks.get(name)) is None:
                break
            known.append(block)
        # A prompt's end goes first, since it is no use without its start.
        for name in reversed(hashes[: len(known)]):
            self._blocks.move_to_end(name)
        states.blocks[: len(known)] = known
        if states.offered is not None:
            states.offered = len(known)
        return len(known) * self._block_tokens

    def keep(self, states: TokenStates, hashes: Sequence[bytes], tokens: int) -> None:
        """vLLM caches blocks before the step that computes them has run, and so may this.

        A request in the same step can then share them, and finds them filled when it reads.
        """
        count = min(tokens // self._block_tokens, len(hashes))
        if states.offered is None or count <= states.offered or not self.width:
            return
        self._grow(states, tokens)
        for place in reversed(range(states.offered, count)):
            self._blocks[hashes[place]] = states.blocks[place]
        states.offered = count
        # vLLM evicts in another order, so twice its cache keeps nearly all that it can hit.
        most_tokens = min(2 * self._cached_tokens, _MOST_BYTES // (4 * self.width))
        while len(self._blocks) * self._block_tokens > most_tokens:
            self._blocks.popitem(last=False)

    def forget(self, states: TokenStates, hashes: Sequence[bytes], start: int) -> None:
        """The read of a request's tokens from `start` has failed."""
        states.offered = None
        for name in hashes[start // self._block_tokens :]:
            self._blocks.pop(name, None)

    def _grow(self, states: TokenStates, tokens: int) -> None:
        while len(states.blocks) * self._block_tokens < tokens:
            states.blocks.append(np.full((self._block_tokens, self.width), np.nan, np.float32))
