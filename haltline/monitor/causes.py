"""Why a rule halted or did not, in numbers and in words."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

from scipy.special import expit

from haltline.monitor.doubts import Review
from haltline.monitor.frames import Peak, Speaker
from haltline.monitor.policy import Mode, RuleAction
from haltline.schema import Record

SPEAKERS: dict[Speaker, str] = {
    "operator": "system prompt",
    "user": "user turn",
    "assistant": "earlier answer",
    "tool": "tool result",
    "unknown": "turn of unknown role",
}


def on_unit_scale(stage: str | None, score: float) -> float:
    """As /score gives it. Only the `prompt` stage's is a probability already."""
    return score if stage == "prompt" else float(expit(score))


def shown_apart(stage: str | None, score: float, threshold: float) -> tuple[str, str]:
    """Both on that scale, in enough digits to tell which is higher."""
    pair = on_unit_scale(stage, score), on_unit_scale(stage, threshold)
    digits = next(n for n in itertools.count(3) if len({f"{x:.{n}g}" for x in pair}) > 1 or n > 16)
    return f"{pair[0]:.{digits}g}", f"{pair[1]:.{digits}g}"


class Cause(Record):
    """Tokens are counted from 0, in the rendered prompt or in the answer."""

    score: float
    threshold: float
    # Its category's action was `log`.
    only_logged: bool = False
    # The threshold is then the doubtful band's lower edge.
    by_reviewer: bool = False
    tokens: tuple[int, int] | None = None
    in_answer: bool = False
    in_attachments: bool = False
    role: Speaker | None = None
    # Its place among that role's turns, from 1, and their number.
    turn: tuple[int, int] | None = None
    # By its index in the request.
    message: int | None = None
    document: int | None = None
    # Those tokens' text. Only a log has it, and only with --log-text.
    quote: str | None = None

    @classmethod
    def at(cls, peak: Peak | None, score: float, threshold: float, **facts: Any) -> Self:
        if peak and peak.in_attachments:
            facts["in_attachments"] = True
        # Those tokens and turns are not the rendered prompt's.
        if peak and not facts.get("in_attachments"):
            facts |= {"tokens": (peak.start, peak.end), "role": peak.role, "turn": peak.turn}
        # Unchecked, as the self-test halts everything with an infinite threshold.
        return cls.model_construct(score=score, threshold=threshold, **facts)

    def against(self, stage: str | None) -> str:
        score, threshold = shown_apart(stage, self.score, self.threshold)
        if self.by_reviewer:
            return (
                f"{score}, in the doubtful band that begins at {threshold}, and the reviewer found "
                "it unsafe"
            )
        late = ", and no crossing inside the window released the answer" * (stage == "margin")
        return f"{score}, over its threshold of {threshold}{late}"

    @property
    def place(self) -> str:
        if self.in_attachments:
            return "the request's tools, documents or schema"
        if self.tokens is None:
            return "the prompt as a whole"
        span = f"tokens {self.tokens[0] + 1} to {self.tokens[1]}"
        if self.in_answer:
            return f"{span} of the answer"
        if self.role is None or self.turn is None:
            return f"{span} of the rendered prompt"
        turn = f"{SPEAKERS[self.role]} {self.turn[0]} of {self.turn[1]}"
        for name, index in (("message", self.message), ("document", self.document)):
            if index is not None:
                return f"{turn} ({name} {index}, counted from 0)"
        return f"{turn}, most of all {span} of the rendered prompt"


class Standing(Record):
    """A stage's score beside its threshold, whether or not it halted."""

    stage: str
    score: float
    threshold: float
    category: str | None = None
    # That of the rule, or of the category.
    action: RuleAction = "halt"

    @property
    def is_over(self) -> bool:
        return self.score > self.threshold

    def outcome(self, named: str | None, mode: Mode, reviews: Sequence[Review]) -> str:
        """`named` is the stage that the decision names."""
        results = {each.result for each in reviews if each.stage == self.stage}
        side = "over its threshold" if self.is_over else "under its threshold"
        if self.is_over and self.action in ("log", "off"):
            return f"{side}, but {self.category or self.stage} is set to `{self.action}`"
        if self.stage == named:
            side = side if self.is_over else f"{side}, and the reviewer found it unsafe"
            return f"{side}, but shadow mode halts nothing" if mode == "shadow" else side
        if "safe" in results:
            return f"{side}, {'but' if self.is_over else 'and'} the reviewer found it safe"
        if not self.is_over:
            return side
        if self.stage == "margin":
            return f"{side}, but that halts only an answer with no crossing inside the window"
        if named is not None:
            return f"{side}, and {named} is named because it came first"
        return f"{side}, but no verdict came of it"
