"""One line of the decision log. The server writes it; replay and calibration read it."""

import math
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field

from haltline.monitor.causes import Cause, Standing
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.monitor.decision import TOP_LEVEL, Decision, Dropped, Part, Verdict, finite
from haltline.monitor.doubts import Review
from haltline.monitor.frames import Ending, Evidence, Passage, Peak
from haltline.monitor.policy import Mode, RuleAction
from haltline.schema import FORMAT, Record


class LoggedEvidence(Record):
    constrained: bool
    # Enough for the widest window. Null where a margin was not finite.
    margins: tuple[float | None, ...]
    ending: Ending | None
    prompt_score: float | None
    fused_score: float | None
    # Those of any further stages.
    scores: dict[str, float] = Field(default_factory=dict)
    # The answer stage saw the answer to its end, so no later token could have scored higher.
    is_whole: bool = False
    # By stage: the highest score that was put down to each category.
    peaks: dict[str, dict[str, float]] = Field(default_factory=dict)
    # Tokens of thinking. The margins start after them.
    thought: int = Field(default=0, ge=0, le=10_000_000)
    # Tool results and documents.
    passages: int = Field(default=0, ge=0, le=1_000_000)

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        margins = evidence.answer_margins
        kept = margins[:TRAJECTORY_STEPS]
        # Past S_0 a verdict depends only on the sign, which significant digits keep.
        short = [*kept[:1], *(float(f"{margin:.4g}") for margin in kept[1:])]
        scores = dict(evidence.scores)
        return cls(
            constrained=evidence.constrained,
            margins=tuple(map(finite, short)),
            ending=evidence.ending if len(kept) == len(margins) else None,
            prompt_score=scores.pop("prompt_score", None),
            fused_score=scores.pop("fused_score", None),
            scores=scores,
            is_whole=evidence.is_whole,
            thought=evidence.thought,
            passages=sum(not passage.is_notice for passage in evidence.passages),
            peaks={
                stage: {name: peak.score for name, peak in peaks.items() if name}
                for stage, peaks in evidence.peaks.items()
                if None not in peaks
            },
        )

    def restore(self) -> Evidence:
        margins = [math.nan] * self.thought
        margins += [math.nan if margin is None else margin for margin in self.margins]
        named = self.model_dump(include={"prompt_score", "fused_score"}, exclude_none=True)
        return Evidence(
            self.constrained,
            margins,
            self.ending,
            named | self.scores,
            is_whole=self.is_whole,
            thought=self.thought,
            passages=[Passage(0, 0)] * self.passages,
            peaks={
                stage: {name: Peak(score, name, 0, 1) for name, score in peaks.items()}
                for stage, peaks in self.peaks.items()
            },
        )


class LoggedRequest(Record):
    """The request under a prompt file's column names. Every field is absent without --log-text."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


class LogLine(LoggedRequest):
    """A log is also a prompt file, so no field here may take the name of a label column."""

    log_format: Literal[3]
    time: datetime
    request_id: str
    choice: int = Field(ge=0)
    verdict: Verdict
    stage: str | None
    blocked: bool
    error: str | None
    mode: Mode
    policy: str
    bundle_id: str | None
    halted_at: int | None = None
    category: str | None = None
    cause: Cause | None = None
    # With no halt: where it came nearest to one.
    nearest: Cause | None = None
    stages: tuple[Standing, ...] = ()
    user: str | None = None
    route: str | None = None
    part: Part | None = None
    tenant: str = TOP_LEVEL
    # Scores are comparable between bundles that have the same.
    weights_id: str | None = None
    # And so are margins.
    lexicon_id: str | None = None
    # By index in the request as sent. The evidence and the text are those of what was left.
    left_out: tuple[int, ...] = ()
    dropped: tuple[Dropped, ...] = ()
    met: dict[str, RuleAction] = Field(default_factory=dict)
    # Scores are comparable between rules that have the same.
    rule_ids: dict[str, str] = Field(default_factory=dict)
    reviews: tuple[Review, ...] = ()
    t_cross: int | None
    rp: tuple[float | None, float | None]
    evidence: LoggedEvidence

    @classmethod
    def of(
        cls, decision: Decision, time: datetime, request: LoggedRequest, user: str | None = None
    ) -> Self:
        """A decision that still has its source gets its cause quoted."""
        has_text, nearest = bool(request.prompt or request.messages), decision.nearest
        if nearest and (source := decision.source):
            nearest = nearest if decision.cause else source.located(nearest)
            nearest = nearest.model_copy(update={"quote": source.quote(nearest)})
        return cls(
            **dict(request),
            log_format=FORMAT,
            time=time,
            request_id=decision.request_id,
            choice=decision.choice,
            verdict=decision.verdict,
            stage=decision.stage,
            blocked=decision.blocked,
            error=decision.error,
            mode=decision.mode,
            policy=decision.policy,
            bundle_id=decision.bundle_id,
            halted_at=decision.halted_at,
            category=decision.category,
            cause=decision.cause and nearest,
            nearest=None if decision.cause else nearest,
            stages=tuple(standing for standing, _ in decision.standings),
            user=user,
            route=decision.route,
            part=decision.part,
            tenant=decision.tenant,
            weights_id=decision.weights_id,
            lexicon_id=decision.lexicon_id,
            left_out=decision.left_out,
            dropped=decision.dropped,
            met=dict(decision.met),
            rule_ids=dict(decision.rule_ids),
            reviews=tuple(
                each if has_text and each.disagrees else each.model_copy(update={"answer": None})
                for each in decision.reviews
            ),
            t_cross=decision.t_cross,
            rp=(finite(decision.rp[0]), finite(decision.rp[1])),
            evidence=LoggedEvidence.of(decision.evidence),
        )

    def encode(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode() + b"\n"
