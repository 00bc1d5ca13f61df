"""The outcome of one choice, as the wire, the metrics and the log see it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from haltline.monitor.causes import Cause
from haltline.monitor.doubts import Review
from haltline.monitor.frames import Evidence
from haltline.monitor.policy import Mode, RuleAction
from haltline.schema import Record

Verdict = Literal["pass", "halt", "would_halt", "error"]
# The tenant of every request that has no other.
TOP_LEVEL = "default"


class Dropped(Record):
    """A tool's result or a document that the model got a notice in place of, by its index."""

    rule: str
    message: int | None = None
    document: int | None = None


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

    @property
    def s0(self) -> float | None:
        return finite(next(iter(self.evidence.answer_margins), None))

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


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
