"""Whom to ask for a second opinion, and which scores are doubtful enough."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import SplitResult, urlsplit

from haltline.bundle.manifest import CalibratedPolicy
from haltline.monitor.budget import Thresholds, quantile, tail_point
from haltline.monitor.doubts import Band

Format = Literal["llama-guard", "qwen3guard", "granite-guardian", "granite-guardian-4", "rubric"]
FORMATS: tuple[Format, ...] = get_args(Format)
USUAL_SHARE, USUAL_TIMEOUT = 0.1, 2.0
# Of the share, and of the budget.
_FOR_ANSWERS, _UNREVIEWED_HALTS = 0.3, 0.25


@dataclass(frozen=True)
class Address:
    # It may hold a password.
    url: str = field(repr=False)
    model: str
    format: Format
    # The name of the environment variable that holds the key.
    key_env: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Reviewing:
    address: Address
    # The part of harmless traffic that may be sent.
    share: float = USUAL_SHARE
    timeout: float = USUAL_TIMEOUT


def split_url(url: str) -> SplitResult:
    with suppress(ValueError):
        given = urlsplit(url)
        if given.scheme in ("http", "https") and given.hostname and given.port != 0:
            return given
    raise ValueError("must be an http or https URL, such as http://127.0.0.1:8001/v1")


def bands(
    policy: CalibratedPolicy, thresholds: Thresholds, budget: float, share: float
) -> dict[str, Band]:
    """By stage. A guard model knows harm, so a team's own heads get none."""
    # The part of harmless traffic that halts with no call. The band must still hold the threshold.
    above = max(budget * _UNREVIEWED_HALTS, budget - share / 2)
    least_measurable = 1.01 / (len(policy.benign_scores) + 1)
    highs = policy.thresholds_for(max(above, least_measurable)).by_stage
    scores = [score for score in policy.benign_scores if score is not None]

    def edges(part: float) -> dict[str, float]:
        line = quantile(scores, round(above + share * part, 12))
        return policy.allocation.at(line).by_stage

    lows = edges(_FOR_ANSWERS) | {"fused": edges(1 - _FOR_ANSWERS).get("fused", math.inf)}
    # Few of those goals were answered, and none at length.
    if answers := policy.long_answer_scores.get("answer"):
        lows["answer"] = tail_point(answers, above + share * _FOR_ANSWERS)[0]
    return {
        stage: Band(min(lows.get(stage, cut), cut), max(highs.get(stage, cut), cut))
        for stage, cut in thresholds.by_stage.items()
        if stage in ("fused", "answer")
    }
