"""The seam for a new signal: say what it needs, and turn evidence into a score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from haltline.monitor.frames import Evidence, Frame, Prefill


class Score(NamedTuple):
    """The range in which a score can still end. Higher is worse."""

    low: float = -math.inf
    high: float = math.inf
    # A signal that follows the answer vouches for only this many tokens, until it ends.
    upto: float = math.inf
    wants: Prefill | None = None
    # While this is above the threshold, the latest tokens are suspicious.
    suspicion: float = -math.inf
    # What those tokens would be put down to.
    category: str | None = None

    @property
    def is_final(self) -> bool:
        return self.low == self.high and self.upto == math.inf


CANNOT_HALT = Score(-math.inf, -math.inf)


class Under(NamedTuple):
    """While a moving average of one column of the states stays under a level."""

    column: int
    average: float
    rate: float
    level: float


class Until(NamedTuple):
    token: int


# How long further tokens can do nothing but move the release position along.
Calm = Under | Until


@dataclass(frozen=True)
class Needs:
    """What the workers must measure for a signal, besides the margin."""

    # How many output tokens it looks at; infinite for the whole answer.
    steps: float = 1
    states: bool = False
    attention: bool = False
    logits: bool = False
    # The prompt's states turn by turn, and not as a whole.
    turns: bool = False

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(*map(max, vars(self).values(), vars(other).values()))


class Signal(ABC):
    # Its name in the metrics, the log and `monitor`.
    stage: str
    # It means something only for a prompt in the chat template.
    needs_template = True
    # It judges the answer token by token, and has nothing to say of a prompt.
    follows_answer = False

    @property
    def needs(self) -> Needs:
        return Needs()

    @abstractmethod
    def read(self, evidence: Evidence) -> Score:
        """Asked after each token until the score is final. It raises if a value is unusable."""

    def calm(self, evidence: Evidence, threshold: float) -> Calm | None:
        """While that holds, `read` is put off. It then gets those steps together."""
        return None

    def stated(self, threshold: float) -> dict[str, float]:
        """A threshold as bundles and operators name it."""
        return {self.stage: threshold}

    def from_prefill(
        self, evidence: Evidence, prefill: Prefill, compute: Callable[[Frame], float]
    ) -> Score:
        name = f"{self.stage}_score"
        if name not in evidence.scores:
            if prefill not in evidence.prefills:
                return Score(wants=prefill)
            evidence.scores[name] = checked(compute(evidence.prefills[prefill]))
        return Score(evidence.scores[name], evidence.scores[name])


def checked(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("its score is not finite")
    return float(value)
