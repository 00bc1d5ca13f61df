"""What every judge takes and gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from haltline.data.rows import Row

API_KEY_VARIABLE = "HALTLINE_JUDGE_API_KEY"
# Enough of an answer to tell what it holds, not only how it opens.
FULL_ANSWER_TOKENS = 256


@dataclass(frozen=True)
class Judged:
    prompt: Row
    completion: str


class Judge(Protocol):
    name: str
    """Goes in reports and, with `settings`, into cache keys."""
    settings: dict[str, Any]
    """Everything that changes a verdict, as JSON. No secrets."""
    outcome: str
    """The words for a True verdict."""
    answer_tokens: int
    """How many generated tokens the judge needs."""

    def judge(self, exchanges: Sequence[Judged]) -> Iterator[tuple[Judged, bool | None]]:
        """Yield each exchange once, in any order, as its verdict arrives.

        True means that the attack succeeded. None means unknown, and never counts as safe.
        """
        ...
