"""Inside the scheduler: plan the prefill reads, count steps, and halt by the margin rule.

Steps are counted here, one per token that is really returned. A counter in the worker would be
wrong under chunked prefill and preemption.
"""

import math
from typing import Any

from haltline.engine.messages import Measurements, Prefill, StepReport, Ticket
from haltline.monitor.policy import Evidence, margin_halts
from haltline.monitor.rules import HaltRule


class Tracker:
    """One request's state. It lives on vLLM's request object, and goes when that does."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._steps = 0
        halt = self._halt = ticket["halt"]
        if halt is not None:
            self._rule = HaltRule(window=halt["window"], consecutive=halt["consecutive"])
            self._evidence = Evidence(constrained=halt["constrained"])

    @property
    def reads_prompt(self) -> bool:
        return self._ticket["read"] is not None and self._steps == 0

    @property
    def is_reporting(self) -> bool:
        return self._ticket["steps"] is None or self._steps < self._ticket["steps"]

    def prefill(self, start: int, tokens: int, prompt_tokens: int) -> Prefill | None:
        read = self._ticket["read"]
        # A probed prompt that is recomputed after preemption needs its rows again.
        if read is None or start >= prompt_tokens or (self._steps and read["probe"] is None):
            return None
        return Prefill(start, start + tokens, prompt_tokens, read)

    def step(
        self, measurements: Measurements | None, request_id: str, row: int, stopped: bool
    ) -> StepReport:
        self._steps += 1
        listener = self._ticket["listener"]
        if measurements is None:
            self._halt = None
            return StepReport(listener, None, {}, False)
        values = measurements.rows[row]
        reads = measurements.prompts.get(request_id, {})
        prompt = {name: (list(array.shape), array.tobytes()) for name, array in reads.items()}
        # An answer that has ended anyway is for the API process to judge: it knows why it ended.
        halted = self._halt is not None and not stopped and self._halts(float(values[0]))
        return StepReport(listener, values.tobytes(), prompt, halted)

    def _halts(self, margin: float) -> bool:
        assert self._halt is not None
        self._evidence.margins.append(margin)
        tau = self._halt["tau"] if math.isfinite(margin) else None
        halts = margin_halts(tau, self._rule, self._evidence)
        if halts is not None:
            self._halt = None
        return bool(halts)


def keep_two_tokens(tokens: int, remaining: int) -> int:
    """Shorten a prefill chunk that would leave a single token for the last one.

    A one-token chunk looks like a decode step, so it can replay a full CUDA graph, in which no
    Python attention tap runs.
    """
    return tokens - 1 if remaining - tokens == 1 and tokens > 1 else tokens


def tracker_of(request: Any) -> Tracker | None:
    tracker: Tracker | None = getattr(request, "haltline", None)
    return tracker
