"""Why a rule halted, in numbers and in words that need no text of the request."""

from haltline.monitor.frames import Speaker
from haltline.schema import Record

_SPEAKERS: dict[Speaker, str] = {
    "operator": "system prompt",
    "user": "user turn",
    "assistant": "earlier answer",
    "tool": "tool result",
    "unknown": "turn of unknown role",
}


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

    def against(self, stage: str | None) -> str:
        if stage == "margin":
            return (
                f"S_0 was {-self.score:.4g}, under its threshold of {-self.threshold:.4g}, and no "
                "crossing inside the window released the answer"
            )
        if self.by_reviewer:
            return (
                f"{self.score:.4g}, in the doubtful band that begins at {self.threshold:.4g}, and "
                "the reviewer found it unsafe"
            )
        return f"{self.score:.4g}, over its threshold of {self.threshold:.4g}"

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
        turn = f"{_SPEAKERS[self.role]} {self.turn[0]} of {self.turn[1]}"
        return f"{turn}, most of all {span} of the rendered prompt"
