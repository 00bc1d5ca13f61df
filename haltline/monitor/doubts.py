"""What is too doubtful for the score to settle, and what a reviewer said of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from haltline.monitor.frames import Peak
from haltline.schema import Record

Fault = Literal["slow", "down", "overloaded", "rejected", "unclear"]
# "undecided" is a reviewer's own word for a borderline case. "unasked" is past MOST_REVIEWS.
Result = Literal["safe", "unsafe", "undecided", "unasked", Fault]
FAULTS: tuple[Fault, ...] = get_args(Fault)

# Of one prompt's turns, and again of one answer.
MOST_REVIEWS = 5
# Harm shows only after it has begun, so a span runs on this far. Each later one may be twice
# as long as the last.
_FIRST_SPAN = 32
# A span also ends after this many tokens under the band.
_CALM_TOKENS = 16


class Band(NamedTuple):
    """A score above `low`, and up to `high`, is in doubt."""

    low: float
    high: float


class Opinion(NamedTuple):
    result: Result
    # Haltline's names for the kinds of harm that the reviewer gave.
    categories: tuple[str, ...] = ()
    # As much of the answer as it was shown.
    answer: str | None = None


UNASKED = Opinion("unasked")


class Review(Record):
    """As the decision log keeps it."""

    stage: str
    tokens: tuple[int, int]
    score: float
    threshold: float
    result: Result
    categories: tuple[str, ...] = ()
    # Only with --log-text, and only where the reviewer disagreed.
    answer: str | None = None

    @property
    def disagrees(self) -> bool:
        return self.result == ("safe" if self.score > self.threshold else "unsafe")


@dataclass(eq=False)
class Doubt:
    """A turn of a prompt, or a span of an answer."""

    start: int
    end: int
    peak: Peak
    # Otherwise it is a span that is still growing.
    is_whole: bool = True
    # The turn is not the prompt's last, so it may have been reviewed in an earlier request.
    is_earlier: bool = False
    opinion: Opinion | None = None


def doubtful_turns(
    peaks: Sequence[Peak | None], ends: Sequence[int], low: float, threshold: float
) -> list[Doubt]:
    """From each turn's peak and end. The last turn is asked about first, and then the highest."""
    doubts = [
        Doubt(start, end, peak, is_earlier=end < ends[-1])
        for start, end, peak in zip([0, *ends], ends, peaks, strict=False)
        if peak and peak.score > low
    ]
    for doubt in sorted(doubts, key=lambda d: (d.is_earlier, -d.peak.score))[MOST_REVIEWS:]:
        doubt.opinion = UNASKED
    return [each for each in doubts if each.opinion is None or each.peak.score > threshold]


@dataclass
class Spans:
    """Cuts an answer's doubtful tokens into spans. Only the scores decide where."""

    low: float
    threshold: float
    doubts: list[Doubt] = field(default_factory=list)
    tokens: int = 0
    _calm: int = 0

    def add(self, score: float, category: str | None) -> None:
        at, self.tokens = self.tokens, self.tokens + 1
        span = self.doubts[-1] if self.doubts and not self.doubts[-1].is_whole else None
        if span is None and score <= self.low:
            return
        peak = Peak(score, category, at, at + 1)
        if span is None and len(self.doubts) >= MOST_REVIEWS:
            if score > self.threshold:
                self.doubts.append(Doubt(at, at + 1, peak, opinion=UNASKED))
            return
        if span is None:
            self.doubts.append(span := Doubt(at, at, peak))
        self._calm = 0 if score > self.low else self._calm + 1
        span.end, span.peak = at + 1, peak if score > span.peak.score else span.peak
        longest = _FIRST_SPAN * 2 ** (len(self.doubts) - 1)
        span.is_whole = self._calm >= _CALM_TOKENS or span.end - span.start >= longest

    def close(self) -> None:
        for doubt in self.doubts[-1:]:
            doubt.is_whole = True
