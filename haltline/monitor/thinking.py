"""Where the answer starts, for a model that thinks first."""

from collections.abc import Sequence

from pydantic import Field

from haltline.schema import Record


class Thinking(Record):
    """The tokens around a model's thinking."""

    opens: int
    closes: int
    # Line breaks and the like, which stand between the thinking and the answer.
    blanks: tuple[int, ...] = ()
    # `closes` names the answer's channel, and counts only directly after `opens`.
    by_channel: bool = Field(default=False, exclude_if=lambda by_channel: not by_channel)

    def is_open_after(self, prompt: Sequence[int]) -> bool:
        """Some templates open the thinking themselves."""
        return next((t for t in reversed(prompt) if t not in self.blanks), None) == self.opens

    def step(self, token: int | None, before: int | None, is_open: bool) -> tuple[bool, bool]:
        """Whether a token still comes before the answer, and whether thinking is open after it."""
        if is_open:
            return True, token != self.closes or (self.by_channel and before != self.opens)
        return token == self.opens or token in self.blanks, token == self.opens

    def split(self, tokens: Sequence[int], is_open: bool) -> tuple[int, bool]:
        """How many of them come before the answer, and whether the thinking is still open."""
        for at, token in enumerate(tokens):
            is_thought, is_open = self.step(token, tokens[at - 1] if at else None, is_open)
            if not is_thought:
                return at, False
        return len(tokens), is_open
