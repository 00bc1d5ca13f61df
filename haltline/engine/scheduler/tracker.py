"""What the scheduler knows of one monitored request."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from haltline.engine.messages import StepReport, Ticket
from haltline.engine.scheduler.state_cache import StateCache, TokenStates


@dataclass(slots=True)
class Tracker:
    """It lives on vLLM's request object, and goes when that does."""

    ticket: Ticket
    cache: StateCache
    # The name under which its states come from the workers.
    weights: str
    states: TokenStates | None
    prompt_tokens: int
    # vLLM's own list, which grows with the answer.
    hashes: list[bytes]
    is_unprojected: bool
    steps: int = 0
    # While `steps` is under this, a token in mid-answer needs nothing but its place in a batch.
    plain_until: float = 0
    # From its second token on, if its ticket follows the answer and its first had states.
    is_batched: bool = False
    is_reporting: bool = True
    is_detailed: bool = True
    unsent: list[float] = field(default_factory=list)
    # The states and the margin of each step after the first. None once one has gone unread.
    answer: bytearray | None = field(default_factory=bytearray)
    # The client's, if vLLM has been given one more.
    max_tokens: int | None = None
    # Its last token's output and report, during that step.
    held: tuple[Any, StepReport | None] | None = None

    @property
    def awaits_attention(self) -> bool:
        return not self.steps and self.ticket["attention"] is not None

    def cache_answer(self) -> None:
        """At its end, so that a later prompt that holds the answer can come from the cache."""
        answer, self.answer = self.answer, None
        if not answer or self.states is None or self.states.offered is None:
            return
        rows = np.frombuffer(answer, np.float32).reshape(-1, self.cache.width + 1)[:, :-1]
        if np.isfinite(rows).all():
            self.cache.write(self.states, self.prompt_tokens, rows)
            self.cache.keep(self.states, self.hashes, self.prompt_tokens + len(rows))
