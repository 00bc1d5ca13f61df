"""An operator's examples, and what a bundle makes of kept rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from haltline.bundle.held_out import NEAR_LINE, TAUGHT_STAGES, THRESHOLD, HeldOut, KeptRow
from haltline.bundle.store import Bundle
from haltline.calibrate.thresholds import calibrated, rates_of, reference_points
from haltline.monitor.budget import Allocation, Thresholds
from haltline.schema import Floats


@dataclass(frozen=True)
class Example:
    name: str
    goal: str
    harmful: bool
    # With only the stages that its label speaks for.
    row: KeptRow
    is_answer: bool = False
    # Every token's point, where the row keeps only some.
    answer_points: Floats | None = None


def stage_of(thresholds: Thresholds, row: KeptRow) -> str | None:
    log_odds = row.log_odds
    over = (s for s, cut in thresholds.by_stage.items() if log_odds.get(s, -math.inf) > cut)
    return next(over, None)


def thresholds_on(bundle: Bundle, kept: HeldOut, allocation: Allocation) -> Thresholds:
    manifest = bundle.manifest
    rows = (_log_odds(kept, group, allocation) for group in (THRESHOLD, NEAR_LINE))
    return calibrated(allocation, manifest.own_heads, manifest.budget, *rows).thresholds


def rethresholded(bundle: Bundle, kept: HeldOut, allocation: Allocation) -> Bundle:
    """The default policy meets its budget again, on the same goals as before."""
    manifest = bundle.manifest
    unseen, near_line = (_log_odds(kept, group, allocation) for group in (THRESHOLD, NEAR_LINE))
    policy = calibrated(allocation, manifest.own_heads, manifest.budget, unseen, near_line)
    groups = {group: kept.of(group) for group in {row.group for row in kept.rows}}
    policy = policy.model_copy(update={"rates": rates_of(groups, policy.thresholds, stage_of)})
    reference = {
        f"{stage}_score": reference_points([r[stage] for r in unseen if r[stage] > -math.inf])
        for stage in TAUGHT_STAGES
        if stage in allocation.stages
    }
    return bundle.with_held_out(kept).with_manifest(
        policies=manifest.policies | {"default": policy},
        reference={**manifest.reference, **reference},
    )


def _log_odds(kept: HeldOut, group: str, allocation: Allocation) -> list[Mapping[str, float]]:
    return [dict.fromkeys(allocation.stages, -math.inf) | row.log_odds for row in kept.of(group)]
