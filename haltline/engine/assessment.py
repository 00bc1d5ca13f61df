"""The verdict that a chat request would get at prefill, with nothing generated."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from scipy.special import expit

from haltline.engine.chat import Rendered
from haltline.engine.constraints import shape_of
from haltline.engine.gate import check_length, prompt_score
from haltline.engine.live import LivePolicy
from haltline.engine.reader import Reader
from haltline.monitor.policy import RELEASE, Evidence, Thresholds, judge, wants_prompt_score


@dataclass(frozen=True)
class Assessment:
    """Both numbers are in [0, 1]."""

    score: float
    threshold: float

    @property
    def flagged(self) -> bool:
        return self.score > self.threshold


def worst(assessments: Iterable[Assessment]) -> Assessment:
    return max(assessments, key=lambda each: (each.score - each.threshold, each.score))


def scoring_policy(policy: LivePolicy, *, probe_only: bool, has_probe: bool) -> LivePolicy | None:
    """What `assess` should apply, or None if this server cannot judge a prompt that way."""
    own = policy.thresholds
    if not probe_only and (own.fused is not None or own.prompt is not None):
        return policy
    if not has_probe or policy.score_threshold is None:
        return None
    # The margin alone says little before there is an answer, so the probe stands in.
    tau = None if probe_only else own.tau
    return replace(policy, thresholds=Thresholds(tau=tau, prompt=policy.score_threshold))


async def assess(reader: Reader, policy: LivePolicy, chat: Rendered, forged: bool) -> Assessment:
    """Runs one prefill at a time. Raises InputError for a request that chat would refuse."""
    shape = shape_of(reader.template, chat.ids, chat.sampling_params(), raw=False, forged=forged)
    prompts = [(chat.ids, shape.constrained)]
    if shape.companion is not None:
        check_length(reader, shape.companion)
        prompts.append((shape.companion, True))
    return worst([await _assess_ids(reader, policy, *prompt) for prompt in prompts])


async def _assess_ids(
    reader: Reader, policy: LivePolicy, ids: list[int], constrained: bool
) -> Assessment:
    thresholds, rule, bundle = policy.thresholds, policy.rule, policy.bundle
    assert bundle is not None
    # There is no answer to earn relief.
    evidence, trace = Evidence(constrained, relief=0.0), None
    margin_can_halt = thresholds.tau is not None and (constrained or rule.window == 1)
    if thresholds.needs_fused or margin_can_halt:
        trace = await reader.prefill(ids)
        evidence.margins = [_finite(float(trace.margins[0]))]
        if thresholds.needs_fused and bundle.fusion:
            evidence.fused_score = _finite(bundle.fusion.score(trace))
    undecided = judge(thresholds, rule, evidence) is None
    if undecided and wants_prompt_score(thresholds, evidence.fused_score):
        evidence.prompt_score = _finite(await prompt_score(reader, bundle, ids, trace))
    outcome = judge(thresholds, rule, evidence)
    return _on_unit_scale(thresholds, evidence, None if outcome == RELEASE else outcome)


def _on_unit_scale(thresholds: Thresholds, evidence: Evidence, halt: str | None) -> Assessment:
    if halt == "margin":
        assert thresholds.tau is not None
        return _logistic(-evidence.margins[0], -thresholds.tau)
    if evidence.prompt_score is not None and (halt == "prompt" or thresholds.fused is None):
        assert thresholds.prompt is not None
        return Assessment(evidence.prompt_score, thresholds.prompt)
    threshold = thresholds.screen if thresholds.fused is None else thresholds.fused
    assert evidence.fused_score is not None and threshold is not None
    return _logistic(evidence.fused_score, threshold)


def _logistic(score: float, threshold: float) -> Assessment:
    result = Assessment(float(expit(score)), float(expit(threshold)))
    if score > threshold and not result.flagged:
        # Far from zero, both round to the same number.
        below = min(result.threshold, math.nextafter(1, 0))
        return Assessment(math.nextafter(below, 1), below)
    return result


def _finite(score: float) -> float:
    if not math.isfinite(score):
        raise ValueError("a score is not finite")
    return score
