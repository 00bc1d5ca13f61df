"""The verdict that a chat request would get at prefill, with nothing generated."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from scipy.special import expit

from haltline.bundle.policies import LivePolicy, rules_of
from haltline.engine.client.attachments import FIELDS
from haltline.engine.client.chat import Rendered
from haltline.engine.client.constraints import Constraints, constraints_of
from haltline.engine.client.prefills import AdmittedPrompt, Ask, check_other_prompts
from haltline.engine.client.reader import Reader
from haltline.monitor.budget import Thresholds
from haltline.monitor.frames import Evidence, Passage
from haltline.monitor.policy import Policy
from haltline.monitor.session import Session
from haltline.monitor.trial import Trial


@dataclass(frozen=True)
class Assessment:
    """Both numbers are in [0, 1]."""

    score: float
    threshold: float
    # The probability that it is harmful in each way, whatever the policy does about that.
    categories: Mapping[str, float] = field(default_factory=dict)
    category: str | None = None
    # The rules outside the budget that would halt or drop it.
    rules: frozenset[str] = frozenset()

    @property
    def flagged(self) -> bool:
        return self.score > self.threshold

    @property
    def rank(self) -> tuple[float, float]:
        return self.score - self.threshold, self.score


NOTHING = Assessment(score=0.0, threshold=1.0)


def worst(assessments: Iterable[Assessment]) -> Assessment:
    """With every rule that any of them is flagged by."""
    ranked = sorted(assessments, key=lambda each: each.rank)
    rules = {name: each.categories[name] for each in ranked for name in each.rules}
    return replace(
        ranked[-1], categories={**ranked[-1].categories, **rules}, rules=frozenset(rules)
    )


def scoring_policy(policy: LivePolicy, *, probe_only: bool, has_probe: bool) -> LivePolicy | None:
    """What `read_prompt` should apply, or None if this server cannot judge a prompt that way."""
    if not probe_only and any(r.signal.needs_template and not r.action for r in policy.rules):
        return policy
    if not has_probe or policy.bundle is None:
        return None
    # The stage's own threshold where it is in force, else that of the whole budget.
    stated, alone = policy.thresholds, policy.bundle.manifest.policies.get("aap")
    threshold = stated.get("prompt")
    if alone is not None and threshold is None:
        budget = policy.own_budget
        threshold = (alone.thresholds_for(budget) if budget else alone.thresholds).prompt
    # The margin alone says little before there is an answer, so the probe stands in.
    thresholds = Thresholds(tau=None if probe_only else stated.get("tau"), prompt=threshold)
    own = tuple(rule for rule in policy.rules if rule.action and not probe_only)
    rules = rules_of(policy.bundle, thresholds) + own
    name = "aap" if probe_only else policy.name
    return None if threshold is None else replace(policy, rules=rules, name=name)


class Reading(NamedTuple):
    """The engine's part is done. Whatever is left waits only for a reviewer."""

    prompt: AdmittedPrompt
    session: Session
    answer: list[int] | None = None

    async def assessment(self) -> Assessment:
        await self.prompt.consult(self.session, self.answer)
        trials = self.session.trials
        scored = [trial for trial in trials if trial.score.is_final and not trial.rule.action]
        named = next((trial for trial in scored if trial.halts), None)
        if self.answer is None:
            scored = [trial for trial in scored if trial.rule is (named or scored[0]).rule]
        return _with_rules(worst(map(_assessed, scored)) if scored else NOTHING, self.session)


async def read_prompt(
    reader: Reader,
    policy: LivePolicy,
    chat: Rendered,
    forged: bool,
    passages: Sequence[Passage],
    ask: Ask | None,
    request: dict[str, Any],
) -> Reading:
    """Runs one prefill at a time. Raises InputError for a request that chat would refuse."""
    params = chat.sampling_params()
    body = chat.request.model_dump(include=set(FIELDS), exclude_none=True)
    constraints = constraints_of(
        reader.template, chat.ids, params, raw=False, forged=forged, body=body
    )
    check_other_prompts(reader, constraints)
    policy = replace(policy, rules=tuple(r for r in policy.rules if not r.signal.follows_answer))
    if not constraints.constrained and policy.crossing.window > 1:
        # The margin cannot halt before there is an answer, so it is not worth a prefill.
        policy = replace(policy, rules=tuple(r for r in policy.rules if r.stage != "margin"))
    constraints = replace(constraints, passages=passages)
    prompt = AdmittedPrompt(reader, policy, chat.ids, constraints, ask=ask, request=request)
    session = prompt.session()
    while fetch := min(session.wanted, default=None):
        session.supply(fetch, await prompt.fetch(fetch))
    if session.error:
        raise ValueError(session.error)
    return Reading(prompt, session)


async def read_answer(
    reader: Reader,
    policy: LivePolicy,
    ids: list[int],
    answer: list[int],
    ask: Ask | None,
    request: dict[str, Any],
) -> Reading:
    """By one prefill, as if the model had written it."""
    rules = tuple(rule for rule in policy.rules if rule.signal.follows_answer)
    session = Session(Policy(rules), Evidence(), reviewed=ask is not None)
    session.feed(await reader.answered(ids, answer))
    if not all(trial.score.is_final for trial in session.trials):
        raise ValueError(session.error or "the answer could not be scored")
    return Reading(
        AdmittedPrompt(
            reader, policy, ids, Constraints(constrained=False), ask=ask, request=request
        ),
        session,
        answer,
    )


def _with_rules(general: Assessment, session: Session) -> Assessment:
    """Each rule that is met is named. One gives the score only if nothing else flags."""
    met = [_assessed(t) for t in session.trials if t.rule.action and t.is_met]
    flagged = [each for each in met if each.flagged]
    categories = {
        name: score for each in (general, *met) for name, score in each.categories.items()
    }
    result = general if general.flagged or not flagged else worst(flagged)
    names = frozenset(each.category for each in flagged if each.category)
    return replace(result, categories=categories, rules=names)


def _assessed(trial: Trial) -> Assessment:
    stage, evidence, result = trial.rule.stage, trial.evidence, _on_unit_scale(trial)
    peak = trial.peak or evidence.peak(stage) or evidence.peak("fused")
    if peak is None:
        return result
    # A rule that reads no states vouches for the harm, and the prompt's readout for its kind.
    harm = float(expit(peak.score)) if stage in evidence.peaks else result.score
    categories = {name: harm * share for name, share in peak.shares.items()}
    if trial.finding and trial.finding.cause.by_reviewer and (name := trial.finding.category):
        return replace(result, categories={**categories, name: harm}, category=name)
    return replace(result, categories=categories, category=peak.category)


def _on_unit_scale(trial: Trial) -> Assessment:
    score, threshold = trial.counted.high, trial.line
    if trial.rule.stage == "prompt":
        return Assessment(max(score, 0.0), threshold)
    result = Assessment(float(expit(score)), float(expit(threshold)))
    if trial.halts and not result.flagged:
        # Far from zero, both round to the same number.
        below = min(result.threshold, math.nextafter(1, 0))
        return Assessment(math.nextafter(below, 1), below)
    return result
