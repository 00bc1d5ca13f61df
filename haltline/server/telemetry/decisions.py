"""A finished session, as a decision."""

import math
from dataclasses import replace

from haltline.bundle.policies import ERROR, LivePolicy
from haltline.monitor.crossing import crossing
from haltline.monitor.decision import Decision, Source, Verdict
from haltline.monitor.session import Halt, Release, Session


def decision_of(
    session: Session,
    policy: LivePolicy,
    request_id: str,
    choice: int,
    held_seconds: float,
    scoring_seconds: float | None,
    source: Source | None = None,
) -> Decision:
    evidence, outcome, margins = session.evidence, session.outcome, session.evidence.answer_margins
    scores = dict(evidence.scores)
    # The worse of each score is reported where a second prompt was judged.
    for name, score in (evidence.restated.scores if evidence.restated else {}).items():
        scores[name] = max(score, scores.get(name, score))
    peaks = dict(evidence.peaks)
    for stage, each in (evidence.restated.peaks if evidence.restated else {}).items():
        both = sorted([*each.values(), *peaks.get(stage, {}).values()], key=lambda p: p.score)
        peaks[stage] = {peak.category: peak for peak in both}
    blocked = policy.enforcing and not isinstance(outcome, Release)
    finding = session.finding if isinstance(outcome, Halt) or not session.error else None
    verdict: Verdict = "error" if session.error else "pass"
    if finding:
        verdict = "halt" if blocked else "would_halt"
    cause = finding.cause if finding else None
    cause = source.located(cause) if cause and source else cause
    anchors = policy.anchors if margins and all(map(math.isfinite, margins)) else None
    return Decision(
        request_id=request_id,
        choice=choice,
        verdict=verdict,
        stage=finding.stage if finding else None,
        blocked=blocked,
        error=session.error,
        # Without the arrays, since a decision may wait in the log's queue.
        evidence=replace(
            evidence,
            scores=scores,
            peaks=peaks,
            restated=None,
            states=[],
            kinds={},
            prefills={},
            token_ids=[],
        ),
        t_cross=crossing(margins, policy.crossing.consecutive),
        rp=anchors.position(margins, blocked) if anchors else (None, None),
        mode=policy.mode,
        policy=policy.name,
        bundle_id=policy.bundle.id if policy.bundle else None,
        held_seconds=held_seconds,
        scoring_seconds=scoring_seconds,
        halted_at=finding.at if finding else None,
        category=finding.category if finding else None,
        cause=cause,
        tenant=policy.tenant,
        notice=policy.notice_for(finding.category) if finding else policy.notices.get(ERROR),
        weights_id=policy.bundle.weights_id if policy.bundle else None,
        lexicon_id=policy.bundle.lexicon_id if policy.bundle else None,
        met={t.rule.stage: t.rule.action for t in session.trials if t.rule.action and t.is_met},
        rule_ids=policy.rule_ids,
        reviews=session.reviews,
        rules=session.policy.rules,
        source=source,
    )
