"""Signals that score the prompt: linear heads over its states, and the probe's attention."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haltline.monitor.frames import SEGMENT_TOKENS, Evidence, Frame, Prefill, present
from haltline.monitor.signals import Needs, Score, Signal, checked
from haltline.schema import Floats

# The first columns of a bundle's projection. Further heads follow them.
LAST, SPAN, MEAN, OPENING = range(4)


def spans(segments: Floats, prompt_tokens: int) -> Floats:
    """Mean states of overlapping spans, each two segments long."""
    sizes = np.minimum(SEGMENT_TOKENS, prompt_tokens - SEGMENT_TOKENS * np.arange(len(segments)))
    sums = segments.astype(np.float32)
    if len(sums) > 1:
        sums, sizes = sums[:-1] + sums[1:], sizes[:-1] + sizes[1:]
    means: Floats = sums / sizes[:, None].astype(np.float32)
    return means


def worst_span(frame: Frame, column: int) -> float:
    """A softmax-weighted mean: unlike log-sum-exp, it does not grow with the prompt's length."""
    scores = spans(present(frame.segments, "hidden states"), frame.prompt_tokens)[:, column]
    weights = np.exp(scores - scores.max())
    return float(weights @ scores / weights.sum())


@dataclass(frozen=True)
class PromptHead(Signal):
    """One column of the projection, at the prompt's worst span."""

    stage: str
    column: int
    offset: float

    @property
    def needs(self) -> Needs:
        return Needs(states=True)

    def read(self, evidence: Evidence) -> Score:
        return self.from_prefill(
            evidence, "plain", lambda frame: worst_span(frame, self.column) + self.offset
        )


@dataclass(frozen=True, eq=False)
class Fused(Signal):
    """Log-odds from the prompt's last position, worst span and mean, its attention and S_0."""

    offsets: Floats  # for the four columns, then for attention
    weights: Floats  # for those five readings, then a constant
    attention_weights: Floats  # [layers * heads * 2], or empty
    stage = "fused"

    @property
    def needs(self) -> Needs:
        return Needs(states=True, attention=self.attention_weights.size > 0)

    def read(self, evidence: Evidence) -> Score:
        return self.from_prefill(evidence, "plain", self.score)

    def score(self, frame: Frame) -> float:
        attention = 0.0
        if self.attention_weights.size:
            logs = np.log(present(frame.attention, "attention").ravel() + 1e-6)
            attention = logs @ self.attention_weights
        readings = [
            present(frame.states, "hidden states")[0, LAST] + self.offsets[LAST],
            worst_span(frame, SPAN) + self.offsets[SPAN],
            present(frame.segments, "states")[:, MEAN].sum() / frame.prompt_tokens
            + self.offsets[MEAN],
            attention + self.offsets[-1],
            checked(frame.margins[0]),
            1.0,
        ]
        return float(np.array(readings) @ self.weights)


@dataclass(frozen=True)
class PromptGate(Signal):
    """A channel's probability of harmful intent."""

    probability: Callable[[Frame], float]
    prefill: Prefill
    reads: Needs
    stage = "prompt"

    @property
    def needs(self) -> Needs:
        return self.reads if self.prefill == "plain" else Needs()

    def read(self, evidence: Evidence) -> Score:
        return self.from_prefill(evidence, self.prefill, self.probability)

    def log_odds(self, score: float) -> float:
        clipped = min(max(score, 1e-15), 1 - 1e-15)
        return math.log(clipped / (1 - clipped)) if math.isfinite(score) else score
