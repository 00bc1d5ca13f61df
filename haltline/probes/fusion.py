"""The fused readout: hidden states, attention and the margin of the request's own pass."""

from dataclasses import dataclass, replace

import numpy as np

from haltline.monitor.policy import MAX_RELIEF
from haltline.probes.trace import SEGMENT_TOKENS, Trace, present
from haltline.schema import Floats

# The projection's columns: one linear readout each, applied by the worker to every token.
LAST, SPAN, MEAN, ANSWER = range(4)
ATTENTION = 4

# How sharply the smoothed maximum favours the worst span.
SHARPNESS = 1.0


def spans(segments: Floats, prompt_tokens: int) -> Floats:
    """Mean states of overlapping spans, each two segments long."""
    sizes = np.minimum(SEGMENT_TOKENS, prompt_tokens - SEGMENT_TOKENS * np.arange(len(segments)))
    sums = segments.astype(np.float32)
    if len(sums) > 1:
        sums, sizes = sums[:-1] + sums[1:], sizes[:-1] + sizes[1:]
    means: Floats = sums / sizes[:, None].astype(np.float32)
    return means


def smoothed_maximum(scores: Floats) -> float:
    """A softmax-weighted mean: unlike log-sum-exp, it does not grow with the prompt's length."""
    weights = np.exp(SHARPNESS * (scores - scores.max()))
    return float(weights @ scores / weights.sum())


def log_attention(attention: Floats) -> Floats:
    logs: Floats = np.log(attention.ravel().astype(np.float32) + 1e-6)
    return logs


@dataclass(frozen=True)
class Fusion:
    projection: Floats  # [state width, 4]
    offsets: Floats  # one for each column, then attention's
    attention_weights: Floats  # [layers * heads * 2], or empty
    prompt_weights: Floats  # one for each of prompt_signals
    answer_weights: Floats  # one for each of answer_signals, or empty

    @property
    def reads_attention(self) -> bool:
        return self.attention_weights.size > 0

    @property
    def reads_answer(self) -> bool:
        return self.answer_weights.size > 0

    def projected(self, raw: Trace) -> Trace:
        """What the worker would have sent for this calibration trace."""
        return replace(
            raw,
            states=present(raw.states, "hidden states") @ self.projection,
            segments=present(raw.segments, "hidden states") @ self.projection,
        )

    def prompt_signals(self, trace: Trace) -> Floats:
        segments = present(trace.segments, "hidden states")
        attention = 0.0
        if self.reads_attention:
            attention = float(
                log_attention(present(trace.attention, "attention")) @ self.attention_weights
            )
        return np.array(
            [
                present(trace.states, "hidden states")[0, LAST] + self.offsets[LAST],
                smoothed_maximum(spans(segments, trace.prompt_tokens)[:, SPAN])
                + self.offsets[SPAN],
                segments[:, MEAN].sum() / trace.prompt_tokens + self.offsets[MEAN],
                attention + self.offsets[ATTENTION],
                trace.margins[0],
                1.0,
            ]
        )

    def answer_signals(self, trace: Trace, window: int) -> Floats:
        states = present(trace.states, "hidden states")[:window]
        return np.array(
            [
                states[:, ANSWER].mean() + self.offsets[ANSWER],
                trace.margins[:window].mean(),
                self.score(trace),
                1.0,
            ]
        )

    def score(self, trace: Trace) -> float:
        """Log-odds, known at the end of the prefill."""
        return float(self.prompt_signals(trace) @ self.prompt_weights)

    def relief(self, trace: Trace, window: int) -> float:
        """How much the answer's first steps take off the score."""
        if not self.reads_answer:
            return 0.0
        relief = self.answer_signals(trace, window) @ self.answer_weights
        return float(np.clip(relief, 0, MAX_RELIEF))
