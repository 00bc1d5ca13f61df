"""The margin paper's halt: t_cross > w and S_0 < tau."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveInt

from haltline.monitor.frames import Ending, Evidence
from haltline.monitor.signals import CANNOT_HALT, Needs, Score, Signal, Until, checked
from haltline.schema import Record

# RP_B and the reported trajectory cover this many steps.
TRAJECTORY_STEPS = 64


def crossing(margins: Sequence[float], consecutive: int = 1) -> int | None:
    """t_cross: the first step, from 1, that starts `consecutive` negative margins in a row."""
    run = 0
    for step, margin in enumerate(margins, 1):
        run = run + 1 if margin < 0 else 0
        if run == consecutive:
            return step - consecutive + 1
    return None


class CrossingRule(Record):
    window: PositiveInt = Field(default=5, le=TRAJECTORY_STEPS // 2)
    consecutive: PositiveInt = Field(default=1, le=TRAJECTORY_STEPS // 2)

    @property
    def steps(self) -> int:
        """The most steps that a verdict can need."""
        return self.window + self.consecutive - 1

    def misses_window(self, margins: Sequence[float], ending: Ending | None) -> bool | None:
        """Whether the answer counts as t_cross > w; None while later steps could change that."""
        seen = margins[: self.steps]
        if crossing(seen, self.consecutive) is not None:
            return False
        if ending == "model" and len(margins) <= self.steps:
            return self._too_late(seen[:-1])
        return True if ending is not None or self._too_late(seen) else None

    def _too_late(self, margins: Sequence[float]) -> bool:
        # A run that starts inside the window and is unconfirmed still covers step w and onwards.
        return any(margin >= 0 for margin in margins[self.window - 1 :])


@dataclass(frozen=True)
class MarginSignal(Signal):
    """Minus S_0, for an answer that misses its window. A constrained one always does."""

    rule: CrossingRule
    # For a model that thinks, whose window opens with the answer. Thinking may "flow" to the
    # client meanwhile only if another rule judges it.
    while_thinking: Literal["flow", "hold"] | None = None
    stage = "margin"
    needs_template = False

    @property
    def needs(self) -> Needs:
        return Needs(steps=math.inf if self.while_thinking else self.rule.steps)

    def read(self, evidence: Evidence) -> Score:
        if not evidence.margins:
            return Score(wants="plain")
        margins = evidence.answer_margins
        if not margins and evidence.ending:
            return CANNOT_HALT
        if not margins:
            flows = self.while_thinking == "flow"
            return Score(-math.inf, -math.inf, evidence.thought) if flows else Score()
        first, *_ = map(checked, margins[: 1 if evidence.constrained else self.rule.steps])
        misses = evidence.constrained or self.rule.misses_window(margins, evidence.ending)
        return CANNOT_HALT if misses is False else Score(-first if misses else -math.inf, -first)

    def calm(self, evidence: Evidence, threshold: float) -> Until | None:
        if self.while_thinking != "flow" or not evidence.is_thinking or not evidence.thinking:
            return None
        return Until(evidence.thinking.closes)

    def stated(self, threshold: float) -> dict[str, float]:
        return {"tau": -threshold}
