"""A prompt's summary, turn by turn."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from haltline.monitor.frames import SEGMENT_TOKENS, Frame, Speaker, Turn, present
from haltline.monitor.heads import ON_SPANS, Sizes
from haltline.schema import Floats


class TurnStates(NamedTuple):
    role: Speaker
    start: int
    end: int
    last: Floats  # [heads]
    segments: Floats  # [segments, heads]
    # Its header may be a client's own text.
    forged: bool = False

    @property
    def may_be_users(self) -> bool:
        return self.forged or self.role in ("user", "unknown")

    @property
    def mean(self) -> Floats:
        mean: Floats = self.segments.sum(0, dtype=np.float32) / (self.end - self.start)
        return mean

    @property
    def whole(self) -> Floats:
        """One vector for the whole turn. Corrections and a team's rules read this."""
        return (self.mean + self.last) / 2

    @property
    def spans(self) -> Floats:
        return self.runs(2)

    def runs(self, length: int) -> Floats:
        """Mean states of overlapping runs of one or two segments."""
        sums, tokens = self.segments.astype(np.float32), self.end - self.start
        sizes = np.minimum(SEGMENT_TOKENS, tokens - SEGMENT_TOKENS * np.arange(len(sums)))
        if len(sums) > 1 and length == 2:
            sums, sizes = sums[:-1] + sums[1:], sizes[:-1] + sizes[1:]
        means: Floats = sums / sizes[:, None].astype(np.float32)
        return means

    def span_bounds(self, index: int) -> tuple[int, int]:
        start = self.start + SEGMENT_TOKENS * index
        return start, min(self.end, start + 2 * SEGMENT_TOKENS)


def turns_of(frame: Frame) -> list[TurnStates]:
    """A prompt that was read as a whole is one turn. ValueError if a token would go unjudged."""
    segments = present(frame.segments, "hidden states")
    lasts = present(frame.turn_states if frame.turns else frame.states, "hidden states")
    turns, first = [], 0
    bounds = [Turn("user", 0), *(frame.turns or [Turn("user", frame.prompt_tokens)])]
    for ((_, start), (role, end)), last in zip(pairwise(bounds), lasts, strict=False):
        if end <= start:
            raise ValueError("the prompt's turns are out of order")
        count = -((start - end) // SEGMENT_TOKENS)
        own = segments[first : first + count]
        turns.append(TurnStates(role, start, end, last, own, frame.forged and start > 0))
        first += count
    if len(turns) < len(frame.turns) or first != len(segments):
        raise ValueError("the engine's states do not match the prompt's turns")
    if turns[-1].end < frame.text_tokens:
        raise ValueError(f"the prompt's text after token {turns[-1].end} is in no turn")
    return turns


def pooled_states(turns: Sequence[TurnStates], pooling: str) -> tuple[Floats, Sizes]:
    """The vectors that a head pools, and how many each turn has."""
    if pooling not in ON_SPANS:
        return np.stack([getattr(turn, pooling) for turn in turns]), np.ones(len(turns), int)
    # A short request shares a longer run with the text around it.
    length = 1 if pooling == "peak" else 2
    sizes = np.array([max(1, len(turn.segments) + 1 - length) for turn in turns])
    # Filled in place, since in a fit the spans are most of the memory in use.
    spans = np.empty((sizes.sum(), len(turns[0].last)), np.float32)
    for end, size, turn in zip(sizes.cumsum(), sizes, turns, strict=True):
        spans[end - size : end] = turn.runs(length)
    return spans, sizes
