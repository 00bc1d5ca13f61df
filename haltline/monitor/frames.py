"""What the engine measured of one choice, as it arrives and as it adds up."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np

from haltline.monitor.thinking import Thinking
from haltline.schema import Floats

# "model": the model ended its own answer. "cut": a length limit or a client's stop did.
Ending = Literal["model", "cut"]
# A pass over the prompt: as it is, with the probe's rows in it, or with the whole answer after it.
Prefill = Literal["plain", "probed", "answer"]

# A prompt's states are summed over runs of this many tokens.
SEGMENT_TOKENS = 8
_END = attrgetter("end")

Role = Literal["operator", "user", "assistant", "tool"]
# "unknown": whoever follows a header that is none of those roles'.
Speaker = Role | Literal["unknown"]


class Turn(NamedTuple):
    role: Speaker
    # The number of prompt tokens up to and including its last.
    end: int


class Passage(NamedTuple):
    """The prompt's tokens that hold a tool's result or a document."""

    start: int
    end: int
    # Its place among the request's texts. None where only a header shows it.
    number: int | None = None
    # Otherwise its text was not found, and this is all that it could be.
    is_exact: bool = True
    # Haltline's own words, in place of one that was dropped.
    is_notice: bool = False

    def among(self, turns: Sequence[Turn]) -> range:
        """The indexes of the turns that hold any of it."""
        first, last = (bisect_right(turns, at, key=_END) for at in (self.start, self.end - 1))
        return range(first, min(last + 1, len(turns)))


def segment_starts(turn_ends: Sequence[int]) -> list[int]:
    """No segment crosses from one turn into the next."""
    bounds = pairwise([0, *turn_ends])
    return [place for start, end in bounds for place in range(start, end, SEGMENT_TOKENS)]


@dataclass(frozen=True, slots=True)
class Frame:
    """A run of output tokens. Row i holds the values from which token `start + i` was sampled.

    States are raw while calibrating, and already projected onto the bundle's heads while serving.
    """

    margins: Floats  # [tokens], NaN where a step was not measured
    start: int = 0
    # It belongs to the last token.
    ending: Ending | None = None
    states: Floats | None = None  # [tokens, heads]
    lexicon_logits: Floats | None = None  # [tokens, ids]
    # The prompt's summary comes with the first token.
    prompt_tokens: int = 0
    segments: Floats | None = None  # [segments, heads]
    # Empty where the prompt is read as a whole.
    turns: Sequence[Turn] = ()
    turn_states: Floats | None = None  # [turns, heads]: at each one's last token
    attention: Floats | None = None  # [layers, heads, 2]: on the probe's rows, and before them
    # Only in a frame that was reported as its tokens came.
    token_ids: Sequence[int] = ()
    # How many of the prompt's tokens must lie in a turn: all before the template's own ending.
    text_tokens: int = 0
    # The session copies these from its evidence.
    forged: bool = False
    passages: Sequence[Passage] = ()
    # [1, heads]: those of the last token itself, which the answer's end may bring.
    last_states: Floats | None = None


class Peak(NamedTuple):
    """Where a stage's score was highest: in tokens of the prompt, or of the answer."""

    score: float
    category: str | None
    start: int
    end: int
    role: Speaker | None = None
    # Its place among that role's turns, from 1, and their number.
    turn: tuple[int, int] | None = None
    # If it is harmful, the probability of each category.
    shares: Mapping[str, float] = {}
    # The number of the passage's text, if it is in one.
    text: int | None = None
    in_attachments: bool = False


@dataclass
class Evidence:
    """All that is known so far about one choice."""

    # The request can steer its own answer, so the answer earns it nothing.
    constrained: bool = False
    margins: list[float] = field(default_factory=list)
    ending: Ending | None = None
    # By the name that the log and the wire use. A score that is here is never computed again.
    scores: dict[str, float] = field(default_factory=dict)
    # The same for the prompt without its prefill, or for raw text put as a user's turn.
    restated: "Evidence | None" = None
    states: list[Floats | None] = field(default_factory=list)
    prefills: dict[Prefill, Frame] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    # A score and a category for each token, by stage, and whether those reach the answer's end.
    series: dict[str, list[float]] = field(default_factory=dict)
    kinds: dict[str, list[str | None]] = field(default_factory=dict)
    is_whole: bool = False
    # By stage: the highest score of each category, and an answer's running category values.
    peaks: dict[str, dict[str | None, Peak]] = field(default_factory=dict)
    averages: dict[str, Floats] = field(default_factory=dict)
    thinking: Thinking | None = None
    is_thinking: bool = False
    last_thought: int | None = None
    # How many tokens came before the answer itself.
    thought: int = 0
    # A client's text holds control tokens, so any header but the first may be that client's.
    forged: bool = False
    passages: Sequence[Passage] = ()
    # The evidence for the words of the request's tools, documents and schema, put as a user's turn.
    attachments: "Evidence | None" = None

    @property
    def answer_margins(self) -> list[float]:
        return self.margins[self.thought :]

    def add_step(self, margin: float, token: int | None) -> None:
        if self.thinking and self.thought == len(self.margins):
            before, self.last_thought = self.last_thought, token
            is_thought, self.is_thinking = self.thinking.step(token, before, self.is_thinking)
            self.thought += is_thought
        self.margins.append(margin)

    def add_steps(self, margins: Sequence[float], tokens: Sequence[int]) -> None:
        if self.thinking is None or self.thought < len(self.margins):
            self.margins += margins
            return
        for margin, token in zip(margins, tokens, strict=True):
            self.add_step(margin, token)

    def add_prefill(self, prefill: Prefill, frame: Frame) -> None:
        if self.forged or self.passages:
            frame = replace(frame, forged=self.forged, passages=self.passages)
        self.prefills[prefill] = frame

    def add_attachment_scores(self) -> None:
        """Once every prompt has been scored. The worse of each is then reported and logged."""
        attached, self.attachments = self.attachments, None
        assert attached is not None
        for name, score in attached.scores.items():
            self.scores[name] = max(score, self.scores.get(name, score))
        for stage, peaks in attached.peaks.items():
            marked = (peak._replace(in_attachments=True) for peak in peaks.values())
            both = [*marked, *self.peaks.get(stage, {}).values()]
            self.peaks[stage] = {p.category: p for p in sorted(both, key=lambda peak: peak.score)}

    def peak(self, stage: str, but: Collection[str] = ()) -> Peak | None:
        peaks = (each for name, each in self.peaks.get(stage, {}).items() if name not in but)
        return max(peaks, key=lambda each: each.score, default=None)


def present(values: Floats | None, name: str) -> Floats:
    if values is None:
        raise ValueError(f"the engine returned no {name}")
    if not np.isfinite(values).all():
        raise ValueError(f"the engine returned non-finite {name}")
    return values
