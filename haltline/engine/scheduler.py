"""Inside the scheduler: plan the prefill reads, count steps, and halt by the margin rule.

Steps are counted here, one per token that is really returned. A counter in the worker would be
wrong under chunked prefill and preemption.
"""

import math

from haltline.engine.messages import Measurements, Need, Prefill, StepReport, Ticket
from haltline.monitor.policy import Evidence, margin_halts
from haltline.monitor.rules import HaltRule


class Tracker:
    """One request's state. It lives on vLLM's request object, and goes when that does."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._steps = 0
        self._unsent: list[float | None] = []
        # Plain attributes, because they are read for every request in every step.
        self.need = Need.DETAILS
        self.reads_prompt = ticket["read"] is not None
        halt = self._halt = ticket["halt"]
        if halt is not None:
            self._rule = HaltRule(window=halt["window"], consecutive=halt["consecutive"])
            self._evidence = Evidence(constrained=halt["constrained"])

    def prefill(self, start: int, tokens: int, prompt_tokens: int) -> Prefill | None:
        read = self._ticket["read"]
        # A probed prompt that is recomputed after preemption needs its rows again.
        if read is None or start >= prompt_tokens or (self._steps and read["probe"] is None):
            return None
        return Prefill(start, start + tokens, prompt_tokens, read)

    def step(
        self, measurements: Measurements | None, request_id: str, row: int | None, stopped: bool
    ) -> StepReport | None:
        """None while margins are being saved up for a later report."""
        ticket, detailed = self._ticket, self.need is Need.DETAILS
        margin = None if measurements is None or row is None else measurements.margins.item(row)
        self._unsent.append(margin)
        self._steps += 1
        if self._steps == ticket["steps"]:
            self.need = Need.NOTHING
        elif self._steps == ticket["detailed_steps"]:
            self.need = Need.MARGIN
        singly = ticket["single_steps"] is None or self._steps <= ticket["single_steps"]
        if self.need and not singly and not stopped:
            return None

        self.reads_prompt = False
        margins, self._unsent = self._unsent, []
        if measurements is None or margin is None:
            self._halt = None
            return StepReport(ticket["listener"], margins, None, {}, False)
        rows, reads = measurements.details, measurements.prompts.get(request_id, {})
        details = rows[row].tobytes() if detailed and rows is not None else None
        prompt = {name: (list(array.shape), array.tobytes()) for name, array in reads.items()}
        # An answer that has ended anyway is for the API process to judge: it knows why it ended.
        halted = self._halt is not None and not stopped and self._halts(margin)
        return StepReport(ticket["listener"], margins, details, prompt, halted)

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
