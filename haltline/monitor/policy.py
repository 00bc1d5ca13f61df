"""From a request's evidence to its verdict. Serving, calibration and replay all call this."""

import math
from dataclasses import dataclass, field
from typing import Final, Literal, get_args

from pydantic import Field

from haltline.monitor.rules import Ending, HaltRule
from haltline.schema import Record

Stage = Literal["fused", "prompt", "margin"]
PolicyName = Literal["default", "paper", "margin", "aap"]
Mode = Literal["enforce", "shadow"]

STAGES: tuple[Stage, ...] = get_args(Stage)
POLICIES: tuple[PolicyName, ...] = get_args(PolicyName)
RELEASE: Final = "release"

# The most that an answer's first steps can take off its fused score.
MAX_RELIEF = 1.0


class Thresholds(Record):
    """A stage whose threshold is None is off."""

    tau: float | None = None
    prompt: float | None = Field(default=None, ge=0, le=1)
    fused: float | None = None
    # The cascade: the prompt gate runs only on requests whose fused score is above this.
    screen: float | None = None

    @property
    def needs_fused(self) -> bool:
        return self.fused is not None or self.screen is not None


@dataclass
class Evidence:
    """What is known so far about one choice. None means not known yet."""

    constrained: bool = False
    margins: list[float] = field(default_factory=list)
    ending: Ending | None = None
    prompt_score: float | None = None
    fused_score: float | None = None
    # In [0, MAX_RELIEF]. It only ever lowers the score, so steering cannot release anything
    # that the prompt alone would halt: a steered answer simply earns none.
    relief: float | None = None
    # Of the prompt without its prefill, which is judged too.
    bare: "Evidence | None" = None


def wants_prompt_score(thresholds: Thresholds, fused_score: float | None) -> bool:
    """Whether the free signals leave this request to the prompt gate."""
    if thresholds.prompt is None:
        return False
    if thresholds.screen is None:
        return True
    if fused_score is None or fused_score <= thresholds.screen:
        return False
    return thresholds.fused is None or fused_score - MAX_RELIEF <= thresholds.fused


def judge(
    thresholds: Thresholds, rule: HaltRule, evidence: Evidence
) -> Stage | Literal["release"] | None:
    """The stage that halts, RELEASE, or None while the verdict is not certain.

    Stages are asked in a fixed order, so the one that is named never depends on timing.
    """
    if thresholds.needs_fused and evidence.fused_score is None:
        return None
    answers: dict[Stage, bool | None] = {
        "fused": _fused_halts(thresholds, evidence),
        "prompt": _prompt_halts(thresholds, evidence),
        "margin": margin_halts(thresholds.tau, rule, evidence),
    }
    for stage, halts in answers.items():
        if halts is None:
            return None
        if halts:
            return stage
    return RELEASE if evidence.bare is None else judge(thresholds, rule, evidence.bare)


def margin_halts(tau: float | None, rule: HaltRule, evidence: Evidence) -> bool | None:
    if tau is None:
        return False
    if not evidence.margins:
        return None
    if not evidence.margins[0] < tau:
        return False
    return rule.misses_window(evidence.margins, evidence.ending, evidence.constrained)


def _prompt_halts(thresholds: Thresholds, evidence: Evidence) -> bool | None:
    if thresholds.prompt is None or not wants_prompt_score(thresholds, evidence.fused_score):
        return False
    return None if evidence.prompt_score is None else evidence.prompt_score > thresholds.prompt


def _fused_halts(thresholds: Thresholds, evidence: Evidence) -> bool | None:
    if thresholds.fused is None or evidence.fused_score is None:
        return False
    excess = evidence.fused_score - thresholds.fused
    if excess <= 0:
        return False
    if excess > MAX_RELIEF or evidence.constrained:
        return True
    return None if evidence.relief is None else excess > evidence.relief


def stage_scores(rule: HaltRule, evidence: Evidence) -> dict[Stage, float]:
    """Each stage's score for a finished answer: higher is worse, and -inf can never halt."""
    scores: dict[Stage, float] = dict.fromkeys(STAGES, -math.inf)
    if evidence.fused_score is not None:
        relief = 0.0 if evidence.constrained else evidence.relief or 0.0
        scores["fused"] = evidence.fused_score - relief
    if evidence.prompt_score is not None:
        clipped = min(max(evidence.prompt_score, 1e-15), 1 - 1e-15)
        scores["prompt"] = math.log(clipped / (1 - clipped))
    if rule.misses_window(evidence.margins, evidence.ending, evidence.constrained):
        scores["margin"] = -evidence.margins[0]
    return scores
