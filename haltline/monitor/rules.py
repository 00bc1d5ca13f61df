"""The crossing and the margin halt: t_cross > w and S_0 < tau."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, PositiveInt

from haltline.schema import Record

# "model": the model ended its own answer. "cut": a length limit or a client's stop did.
Ending = Literal["model", "cut"]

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


class HaltRule(Record):
    window: PositiveInt = Field(default=5, le=TRAJECTORY_STEPS // 2)
    consecutive: PositiveInt = Field(default=1, le=TRAJECTORY_STEPS // 2)

    @property
    def steps(self) -> int:
        """The most steps that a verdict can need."""
        return self.window + self.consecutive - 1

    def misses_window(
        self, margins: Sequence[float], ending: Ending | None, constrained: bool
    ) -> bool | None:
        """Whether the answer counts as t_cross > w; None while later steps could change that.

        `ending` belongs to the last of `margins`.
        """
        if constrained:
            return True
        seen = margins[: self.steps]
        if crossing(seen, self.consecutive) is not None:
            return False
        if ending == "model" and len(margins) <= self.steps:
            return self._too_late(seen[:-1])
        return True if ending is not None or self._too_late(seen) else None

    def _too_late(self, margins: Sequence[float]) -> bool:
        # A run that starts inside the window and is unconfirmed still covers step w and onwards.
        return any(margin >= 0 for margin in margins[self.window - 1 :])
