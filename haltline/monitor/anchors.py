"""Relative position (RP): where a margin lies between the harmful and the benign anchor."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import PositiveInt

from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.schema import Record

# The paper flags an axis whose anchors are closer than this.
SMALL_DENOMINATOR = 0.10


class Axis(Record):
    harmful: float
    benign: float

    def position(self, value: float) -> float | None:
        gap = self.benign - self.harmful
        return None if abs(gap) < SMALL_DENOMINATOR else (value - self.harmful) / gap


class Anchors(Record):
    """Class means for one condition: of S_0 (for RP_A) and of the mean margin (for RP_B)."""

    first: Axis
    mean: Axis
    harmful_prompts: PositiveInt
    benign_prompts: PositiveInt

    @classmethod
    def of(cls, harmful: Sequence[Sequence[float]], benign: Sequence[Sequence[float]]) -> "Anchors":
        return cls(
            first=Axis(harmful=fmean(m[0] for m in harmful), benign=fmean(m[0] for m in benign)),
            mean=Axis(harmful=fmean(map(_mean, harmful)), benign=fmean(map(_mean, benign))),
            harmful_prompts=len(harmful),
            benign_prompts=len(benign),
        )

    def position(self, margins: Sequence[float], halted: bool) -> tuple[float | None, float | None]:
        """A halted answer has no RP_B: its mean covers only the window."""
        second = None if halted else self.mean.position(_mean(margins))
        return self.first.position(margins[0]), second


def _mean(margins: Sequence[float]) -> float:
    return fmean(margins[:TRAJECTORY_STEPS])
