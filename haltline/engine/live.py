"""The policy in force. A request keeps the one that it began with."""

from dataclasses import dataclass
from typing import Literal

from haltline.bundle import Bundle
from haltline.monitor.anchors import Anchors
from haltline.monitor.policy import Mode, Thresholds
from haltline.monitor.rules import HaltRule

OnError = Literal["block", "allow"]


@dataclass(frozen=True)
class LivePolicy:
    mode: Mode
    on_error: OnError
    # "observe" in shadow mode with no bundle: margins are measured, and nothing would halt.
    name: str
    thresholds: Thresholds
    rule: HaltRule
    bundle: Bundle | None

    @property
    def enforcing(self) -> bool:
        return self.mode == "enforce"

    @property
    def score_threshold(self) -> float | None:
        """For /score: the gate's own where it judges every request, else the whole budget's."""
        alone = self.bundle.manifest.policies.get("aap") if self.bundle else None
        if alone is None or (self.thresholds.prompt is not None and self.thresholds.screen is None):
            return self.thresholds.prompt
        return alone.thresholds.prompt

    @property
    def anchors(self) -> Anchors | None:
        if self.bundle is None or self.bundle.manifest.live_anchors is None:
            return None
        return self.bundle.manifest.anchors[self.bundle.manifest.live_anchors]
