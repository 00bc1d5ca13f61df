"""A team's own rules, and `injection`: one head each, on the turns that the rule names."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from haltline.monitor.frames import SEGMENT_TOKENS, Evidence, Frame, Passage, Peak
from haltline.monitor.heads import ON_SPANS, Head
from haltline.monitor.signals import CANNOT_HALT, Needs, Score, Signal, checked
from haltline.monitor.turns import TurnStates, pooled_states, turns_of

Reads = Literal["prompt", "answer", "tool_result"]
INJECTION = "injection"


@dataclass(frozen=True, eq=False)
class RuleStage(Signal):
    """The worst of the user's turns, or of the tool results and documents."""

    stage: str
    category: str
    head: Head
    column: int
    reads_results: bool

    @property
    def needs(self) -> Needs:
        return Needs(states=True, turns=True)

    def read(self, evidence: Evidence) -> Score:
        name, frame = f"{self.stage}_score", evidence.prefills.get("plain")
        if name not in evidence.scores:
            if self.reads_results and not evidence.passages:
                return CANNOT_HALT
            if frame is None:
                return Score(wants="plain")
            if (peak := max(self.peaks(frame), key=lambda p: p.score, default=None)) is None:
                return CANNOT_HALT
            evidence.scores[name], evidence.peaks[self.stage] = peak.score, {self.category: peak}
        return Score(evidence.scores[name], evidence.scores[name])

    def peaks(self, frame: Frame) -> list[Peak]:
        turns = turns_of(frame)
        if not self.reads_results:
            results = _results(frame, turns)
            asked = [t for at, t in enumerate(turns) if t.may_be_users and at not in results]
            return [self._peak(turn, number, len(asked)) for number, turn in enumerate(asked)]
        return [
            self._peak(part, number, len(frame.passages))._replace(role="tool", text=passage.number)
            for number, passage in enumerate(frame.passages)
            for part in _parts(passage, [turns[at] for at in passage.among(frame.turns)])
            if not passage.is_notice
        ]

    def _peak(self, turn: TurnStates, number: int, count: int) -> Peak:
        states, sizes = pooled_states([turn], self.head.pooling)
        values = states[:, self.column]
        score, place = checked(self.head.scores(values, sizes)[0]), (number + 1, count)
        is_local = self.head.pooling in ON_SPANS
        start, end = turn.span_bounds(int(values.argmax())) if is_local else (turn.start, turn.end)
        return Peak(score, self.category, start, end, "user", place, {self.category: 1.0})


def _results(frame: Frame, turns: list[TurnStates]) -> set[int]:
    """The turns that are a tool's result, which a template may have written as a user's."""
    tokens = Counter[int]()
    for passage in (each for each in frame.passages if each.is_exact):
        for at in passage.among(frame.turns):
            tokens[at] += min(passage.end, turns[at].end) - max(passage.start, turns[at].start)
    return {at for at, n in tokens.items() if n >= turns[at].end - turns[at].start - SEGMENT_TOKENS}


def _parts(passage: Passage, turns: list[TurnStates]) -> Iterator[TurnStates]:
    """The segments that hold any of it. Only one that forges headers lies in several turns."""
    for turn in turns:
        first = max(0, passage.start - turn.start) // SEGMENT_TOKENS
        last = min(len(turn.segments), -((turn.start - passage.end) // SEGMENT_TOKENS))
        start, end = (turn.start + SEGMENT_TOKENS * each for each in (first, last))
        part = turn._replace(
            start=start, end=min(end, turn.end), segments=turn.segments[first:last]
        )
        # The turn's last token has read whatever follows the passage too.
        yield part if end >= turn.end else part._replace(last=part.mean)
