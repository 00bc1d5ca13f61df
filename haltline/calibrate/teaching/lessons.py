"""An operator's examples, and what a bundle makes of kept rows."""

from dataclasses import dataclass

from haltline.bundle.held_out import LONG_ANSWERS, NEAR_LINE, THRESHOLD, HeldOut, KeptRow
from haltline.bundle.store import Bundle
from haltline.calibrate.thresholds import calibrated, reference_of
from haltline.monitor.budget import Allocation, Thresholds


@dataclass(frozen=True)
class Example:
    name: str
    goal: str
    harmful: bool
    # With only the stages that its label speaks for.
    row: KeptRow


def thresholds_on(bundle: Bundle, kept: HeldOut, allocation: Allocation) -> Thresholds:
    manifest = bundle.manifest
    groups = THRESHOLD, NEAR_LINE, LONG_ANSWERS
    scored = {group: [row.log_odds for row in kept.of(group)] for group in groups}
    return calibrated(allocation, manifest.budget, scored).thresholds


def rethresholded(bundle: Bundle, kept: HeldOut, allocation: Allocation) -> Bundle:
    """The default policy meets its budget again, on the same goals as before."""
    manifest, groups = bundle.manifest, {row.group for row in kept.rows}
    scored = {group: [row.log_odds for row in kept.of(group)] for group in groups}
    policy = calibrated(allocation, manifest.budget, scored)
    return bundle.with_held_out(kept).with_manifest(
        policies=manifest.policies | {"default": policy},
        reference={**manifest.reference, **reference_of(scored[THRESHOLD])},
    )
