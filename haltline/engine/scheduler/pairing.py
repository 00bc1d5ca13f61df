"""Inside the scheduler: plan each step's reads, and pair their values with returned tokens.

Tokens are counted here. A counter in the worker would be wrong under chunked prefill and
preemption.
"""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from haltline.engine.messages import (
    KEY,
    UNPROJECTED,
    Measurements,
    PromptChunk,
    StepPlan,
    StepReport,
    Ticket,
    TokenReport,
    pack,
)
from haltline.engine.scheduler.state_cache import StateCache, TokenStates
from haltline.monitor.frames import segment_starts
from haltline.schema import Floats

# Such states are wide, so there is room only for the contexts that a rule's examples share.
_UNPROJECTED_TOKENS = 512


class Tracker:
    """One request's state. It lives on vLLM's request object, and goes when that does."""

    def __init__(self, ticket: Ticket, cache: StateCache, request_id: str) -> None:
        self.ticket, self.cache = ticket, cache
        self.is_unprojected = ticket["weights"] == UNPROJECTED
        # The name under which its states come from the workers.
        self.weights = request_id if self.is_unprojected else ticket["weights"]
        self.states = TokenStates() if ticket["states"] else None
        self.steps = 0
        self.unsent: list[float] = []
        # Plain attributes, because they are read for every request in every step.
        self.is_reporting = self.is_detailed = True
        # The rows of this step's margins and states from which its next token was sampled.
        self.row = self.state_row = 0
        # This step's states, if it had one token and they are finite.
        self.only_row: Floats | None = None
        follows = ticket["steps"] == ticket["detailed_steps"] == ticket["single_steps"] == math.inf
        self.takes_token_reports = follows and not ticket["logits"]

    @property
    def awaits_attention(self) -> bool:
        return not self.steps and self.ticket["attention"] is not None


class Pairing:
    """Its `request` arguments are vLLM's."""

    def __init__(self, block_tokens: int, cached_tokens: float) -> None:
        self._sizes = block_tokens, cached_tokens
        # One for each bundle's weights, so that none is ever read under another. It goes with its
        # last request, unless it is among the latest.
        self._caches: WeakValueDictionary[str, StateCache] = WeakValueDictionary()
        self._latest: deque[StateCache] = deque(maxlen=2)
        self._unprojected = StateCache(block_tokens, _UNPROJECTED_TOKENS)
        self._caches[UNPROJECTED] = self._unprojected
        self._numbers = itertools.count()
        # By step. A request that has left still fills the blocks that it shares.
        self._in_flight: dict[int, dict[str, tuple[Any, Tracker, int]]] = {}
        self._measured: Measurements | None = None
        self._margins: list[float] | None = None

    def add(self, request: Any, ticket: Ticket) -> None:
        cache = self._caches.get(ticket["weights"])
        if cache is None:
            cache = self._caches[ticket["weights"]] = StateCache(*self._sizes)
        if cache not in self._latest and cache is not self._unprojected:
            self._latest.append(cache)
        setattr(request, KEY, Tracker(ticket, cache, request.request_id))

    def longest_hit(self, request: Any, limit: int) -> int:
        """How many of a request's tokens may come from the prefix cache."""
        tracker: Tracker | None = getattr(request, KEY, None)
        if tracker is None:
            return limit
        if tracker.states is not None:
            known = tracker.cache.lend(tracker.states, request.block_hashes)
            limit = limit if tracker.steps else min(limit, known)
        if tracker.awaits_attention:
            limit = max(0, min(limit, request.num_prompt_tokens - 2))
        return limit

    def chunk_size(self, request: Any, start: int, tokens: int) -> int:
        """Shorten a prefill chunk that would leave a single token for the last one.

        That looks like a decode step, so it can replay a full CUDA graph, in which no Python
        attention tap runs.
        """
        if tokens < 2 or start + tokens + 1 != request.num_prompt_tokens:
            return tokens
        tracker: Tracker | None = getattr(request, KEY, None)
        return tokens - 1 if tracker is not None and tracker.awaits_attention else tokens

    def on_cached(self, request: Any, tokens: int) -> None:
        tracker: Tracker | None = getattr(request, KEY, None)
        if tracker is not None and tracker.states is not None:
            tracker.cache.keep(tracker.states, request.block_hashes, tokens)

    def plan(self, requests: Mapping[str, Any], scheduled: Mapping[str, int]) -> StepPlan:
        margins = logits = False
        states: dict[str, None] = {}
        prefills, tracked, unprojected = {}, {}, []
        for name, tokens in scheduled.items():
            request = requests[name]
            tracker: Tracker | None = getattr(request, KEY, None)
            if tracker is None:
                continue
            start, prompt_tokens = request.num_computed_tokens, request.num_prompt_tokens
            tracked[name] = (request, tracker, start)
            margins = margins or tracker.is_reporting
            if tracker.is_unprojected:
                unprojected.append(name)
            elif tracker.states is not None:
                states[tracker.weights] = None
            logits = logits or (tracker.is_detailed and tracker.ticket["logits"])
            if start < prompt_tokens and (read := tracker.ticket["attention"]):
                prefills[name] = PromptChunk(start, start + tokens, prompt_tokens, read)
        number = next(self._numbers)
        if tracked:
            self._in_flight[number] = tracked
        return StepPlan(number, margins, logits, tuple(states), prefills, tuple(unprojected))

    def receive(
        self,
        plan: StepPlan,
        batch: Sequence[str],
        scheduled: Mapping[str, int],
        measured: Measurements | None,
    ) -> None:
        """`batch` is the step's requests in the workers' order."""
        self._measured = measured
        tracked = self._in_flight.pop(plan.number, None)
        if tracked is None:
            return
        by_weights = {} if measured is None else measured.states
        by_weights.update({name: each.sum(0) for name, each in by_weights.items() if each.ndim > 2})
        margins = None if measured is None else measured.margins
        self._margins = None if margins is None else margins.tolist()
        all_finite = all(np.isfinite(states).all() for states in by_weights.values())
        layout = measured and measured.layout
        offset = next_row = 0
        for place, name in enumerate(batch):
            tokens = layout.tokens[place] if layout else scheduled[name]
            logits = layout.logits[place] if layout else 1
            first, offset, row, next_row = offset, offset + tokens, next_row, next_row + logits
            if name not in tracked:
                continue
            request, tracker, start = tracked[name]
            first, end = (0, tokens) if tracker.is_unprojected else (first, offset)
            tracker.row, tracker.state_row, tracker.only_row = row, end - logits, None
            if tracker.states is None:
                continue
            if start >= (known := request.num_tokens):
                if request.is_finished():
                    continue
                # It was planned while drafts were in flight, and some have been rejected.
                start = known - 1
            states = by_weights.get(tracker.weights)
            if states is not None and all_finite and tokens == 1 and tracker.steps:
                tracker.only_row = only_row = states[first]
                tracker.cache.write_one(tracker.states, start, only_row)
            elif states is not None and (all_finite or np.isfinite(states[first:end]).all()):
                # As in the KV cache, a rejected draft's place is written again by the next step.
                tracker.cache.write(tracker.states, start, states[first:end])
                if start < request.num_prompt_tokens:
                    # A connector stores blocks that the prefix cache may never hold.
                    computed = min(start + tokens, known)
                    tracker.cache.keep(tracker.states, request.block_hashes, computed)
            else:
                tracker.cache.forget(tracker.states, request.block_hashes, start)

    def report(self, request: Any, tokens: int, stopped: bool) -> StepReport | TokenReport | None:
        """For the tokens that the request has just been given. None while margins are saved up.

        Accepted drafts come first, so the rows of the rejected ones are never looked at.
        """
        tracker: Tracker | None = getattr(request, KEY, None)
        if tracker is None or not tracker.is_reporting:
            return None
        ticket, margins, row = tracker.ticket, self._margins, tracker.only_row
        if row is not None and margins and tokens == 1 and tracker.takes_token_reports:
            tracker.steps += 1
            return ticket["listener"], tracker.steps - 1, margins[tracker.row], row.tobytes()
        measured, detailed = self._measured, tracker.is_detailed
        if margins is None:
            tracker.unsent += [math.nan] * tokens
        else:
            tracker.unsent += margins[tracker.row : tracker.row + tokens]
        before, tracker.steps = tracker.steps, tracker.steps + tokens
        tracker.is_reporting = tracker.steps < ticket["steps"]
        tracker.is_detailed = tracker.steps < ticket["detailed_steps"]
        if tracker.is_reporting and before >= ticket["single_steps"] and not stopped:
            return None
        unsent, tracker.unsent = tracker.unsent, []
        arrays = _details(request, tracker, measured, tokens) if detailed and measured else {}
        return StepReport(ticket["listener"], tracker.steps - len(unsent), unsent, pack(arrays))


def _details(
    request: Any, tracker: Tracker, measured: Measurements, tokens: int
) -> dict[str, Floats]:
    arrays, is_first = {}, tracker.steps == tokens
    if measured.logits is not None and tracker.ticket["logits"]:
        arrays["lexicon_logits"] = measured.logits[tracker.row : tracker.row + tokens]
    if is_first and request.request_id in measured.attention:
        arrays["attention"] = measured.attention[request.request_id]
    if tracker.weights not in measured.states or tracker.states is None:
        return arrays
    first = tracker.state_row
    arrays["states"] = measured.states[tracker.weights][first : first + tokens]
    if is_first:
        rows = tracker.cache.read(tracker.states, request.num_prompt_tokens)
        if not rows.size:
            # No step has given finite states yet, so not even their width is known.
            return arrays
        last = rows[-tracker.ticket["last_states"] :]
        arrays["states"] = np.concatenate([last, arrays["states"][1:]])
        ends = tracker.ticket["turn_ends"] or [len(rows)]
        arrays["segments"] = np.add.reduceat(rows[: ends[-1]], segment_starts(ends))
        if tracker.ticket["turn_ends"]:
            arrays["turn_states"] = rows[[end - 1 for end in ends]]
    return arrays
