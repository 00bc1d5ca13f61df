"""The outcome of one choice, as the wire, the metrics and the log see it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from haltline.monitor.causes import Cause, Standing, on_unit_scale
from haltline.monitor.doubts import Review
from haltline.monitor.frames import Evidence, Peak
from haltline.monitor.policy import Mode, Rule, RuleAction
from haltline.schema import Record

Verdict = Literal["pass", "halt", "would_halt", "error"]
Part = Literal["prompt", "answer"]
# The tenant of every request that has no other.
TOP_LEVEL = "default"


class Dropped(Record):
    """A tool's result or a document that the model got a notice in place of, by its index."""

    rule: str
    message: int | None = None
    document: int | None = None


class Source(Protocol):
    """The request behind a decision."""

    def located(self, cause: Cause) -> Cause: ...

    def quote(self, cause: Cause) -> str | None: ...

    def turns(self, cause: Cause | None) -> list[dict[str, Any]]: ...


@dataclass(frozen=True)
class Decision:
    request_id: str
    choice: int
    verdict: Verdict
    stage: str | None
    # Whether the client got a notice in place of the answer: a halt, or an error under "block".
    blocked: bool
    error: str | None
    evidence: Evidence
    t_cross: int | None
    rp: tuple[float | None, float | None]
    mode: Mode
    policy: str
    bundle_id: str | None
    held_seconds: float
    # None when no stage judged the prompt.
    scoring_seconds: float | None
    # The number of tokens before the one that halted it.
    halted_at: int | None = None
    category: str | None = None
    cause: Cause | None = None
    tenant: str = TOP_LEVEL
    # The operator's own words for the client, if there are any.
    notice: str | None = None
    weights_id: str | None = None
    lexicon_id: str | None = None
    # The request's messages, by index, that the prompt was judged and answered without.
    left_out: tuple[int, ...] = ()
    dropped: tuple[Dropped, ...] = ()
    # The rules outside the budget that it met, whichever stage is named.
    met: Mapping[str, RuleAction] = field(default_factory=dict)
    # The id of each rule of the control file that judged it.
    rule_ids: Mapping[str, str] = field(default_factory=dict)
    reviews: tuple[Review, ...] = ()
    rules: tuple[Rule, ...] = ()
    source: Source | None = None
    # Only of a scoring route, which judges a prompt and an answer apart.
    route: str | None = None
    part: Part | None = None

    @property
    def s0(self) -> float | None:
        return finite(next(iter(self.evidence.answer_margins), None))

    @property
    def standings(self) -> list[tuple[Standing, Cause]]:
        """Each stage that has a score, and where that was highest."""
        scores = self.evidence.scores | ({} if self.s0 is None else {"margin_score": -self.s0})
        return [
            _standing(rule, score, self.evidence)
            for rule in self.rules
            if (score := finite(scores.get(f"{rule.stage}_score"))) is not None
        ]

    @property
    def nearest(self) -> Cause | None:
        """Where it halted, or else where it came nearest to that."""
        placed = [cause for _, cause in self.standings if cause.tokens or cause.in_attachments]
        return self.cause or max(placed, key=lambda c: c.score - c.threshold, default=None)

    def told(self) -> dict[str, Any]:
        """What any application is told of a halt. No score is in it."""
        cause = self.cause
        if self.verdict != "halt" or cause is None:
            return {}
        found_in = "answer" if cause.in_answer else "tools" if cause.in_attachments else "prompt"
        facts = {
            "rule": self.stage if self.stage in self.met else None,
            "found_in": found_in,
            "message": cause.message,
            "document": cause.document,
        }
        told = {name: fact for name, fact in facts.items() if fact is not None}
        return {"verdict": self.verdict, "category": self.category, **told}

    def explained(self) -> dict[str, Any]:
        """What the inspector shows, on the scale of /score."""
        nearest = self.nearest
        nearest = self.source.located(nearest) if nearest and self.source else nearest
        stages = [
            {
                "stage": each.stage,
                "score": on_unit_scale(each.stage, each.score),
                "threshold": on_unit_scale(each.stage, each.threshold),
                "is_over": each.is_over,
                "category": each.category,
                "outcome": each.outcome(self.stage, self.mode, self.reviews),
            }
            for each, _ in self.standings
        ]
        return {
            "stages": stages,
            "where": nearest and nearest.place,
            "answer_tokens": nearest.tokens if nearest and nearest.in_answer else None,
            "turns": self.source.turns(nearest) if self.source else [],
        }

    def exposed(self) -> dict[str, Any]:
        """The `monitor` object of --expose-scores."""
        cause = self.cause
        reviews = [each.model_dump(mode="json", exclude={"answer"}) for each in self.reviews]
        return {
            "verdict": self.verdict,
            "stage": self.stage,
            "s0": self.s0,
            "t_cross": self.t_cross,
            "margins": [finite(margin) for margin in self.evidence.margins],
            "prompt_score": None,
            "fused_score": None,
            **self.evidence.scores,
            "rp": list(self.rp),
            **{f"{stage}_scores": scores for stage, scores in self.evidence.series.items()},
            "halted_at": self.halted_at,
            "category": self.category,
            "why": cause and {"score": cause.against(self.stage), "where": cause.place},
            "thinking_tokens": self.evidence.thought,
            **({"reviews": reviews} if reviews else {}),
        }


def _standing(rule: Rule, score: float, evidence: Evidence) -> tuple[Standing, Cause]:
    """A category that can halt counts before a higher one that is spared."""
    peak: Peak | None = evidence.peak(rule.stage, but=rule.spared)
    if peak is None or peak.score <= rule.threshold:
        peak = evidence.peak(rule.stage)
    # A stage that reads no states has the category of the prompt's readout.
    named = peak or (None if rule.signal.follows_answer else evidence.peak("fused"))
    category, score = named.category if named else None, peak.score if peak else score
    action: RuleAction = rule.action or "halt"
    if category in rule.spared:
        action = "log" if category in rule.logged else "off"
    standing = Standing.model_construct(
        stage=rule.stage, score=score, threshold=rule.threshold, category=category, action=action
    )
    return standing, Cause.at(peak, score, rule.threshold, in_answer=rule.signal.follows_answer)


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
