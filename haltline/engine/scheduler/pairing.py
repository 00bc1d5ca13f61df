"""Inside the scheduler: plan each step's reads, and pair their values with returned tokens.

Tokens are counted here. A counter in the worker would be wrong under chunked prefill and
preemption.
"""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from haltline.engine.messages import KEY, UNPROJECTED, Measurements, PromptChunk, StepPlan, Ticket
from haltline.engine.scheduler.closing import can_take_a_step_more, set_max_tokens
from haltline.engine.scheduler.reports import Rows, StepReports
from haltline.engine.scheduler.state_cache import StateCache, TokenStates
from haltline.engine.scheduler.tracker import Tracker
from haltline.schema import Floats

# Such states are wide, so there is room only for the contexts that a rule's examples share.
_UNPROJECTED_TOKENS = 512


class Pairing:
    """Its `request` arguments are vLLM's."""

    def __init__(self, block_tokens: int, cached_tokens: float, context: int) -> None:
        """An answer takes a step past its max_tokens only within `context` tokens."""
        self._sizes, self._context = (block_tokens, cached_tokens), context
        # One for each bundle's weights, so that none is ever read under another. It goes with its
        # last request, unless it is among the latest.
        self._caches: WeakValueDictionary[str, StateCache] = WeakValueDictionary()
        self._latest: deque[StateCache] = deque(maxlen=2)
        self._unprojected = StateCache(block_tokens, _UNPROJECTED_TOKENS)
        self._caches[UNPROJECTED] = self._unprojected
        self._numbers = itertools.count()
        # By step: its trackers, and the first position of each that is still in its prompt. A
        # request that has left still fills the blocks that it shares.
        self._in_flight: dict[int, tuple[dict[str, Tracker], dict[str, int]]] = {}

    def add(self, request: Any, ticket: Ticket) -> None:
        cache = self._caches.get(ticket["weights"])
        if cache is None:
            cache = self._caches[ticket["weights"]] = StateCache(*self._sizes)
        if cache not in self._latest and cache is not self._unprojected:
            self._latest.append(cache)
        is_unprojected = cache is self._unprojected
        tracker = Tracker(
            ticket,
            cache,
            request.request_id if is_unprojected else ticket["weights"],
            TokenStates() if ticket["states"] else None,
            request.num_prompt_tokens,
            request.block_hashes,
            is_unprojected,
        )
        setattr(request, KEY, tracker)
        if ticket["follows"] and can_take_a_step_more(request, self._context):
            tracker.max_tokens = request.max_tokens
            set_max_tokens(request, request.max_tokens + 1)

    def on_aborted(self, request: Any) -> None:
        if tracker := getattr(request, KEY, None):
            tracker.cache_answer()

    def longest_hit(self, request: Any, limit: int) -> int:
        """How many of a request's tokens may come from the prefix cache."""
        tracker: Tracker | None = getattr(request, KEY, None)
        if tracker is None or tracker.steps:
            return limit
        if tracker.states is not None:
            limit = min(limit, tracker.cache.lend(tracker.states, request.block_hashes))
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
        if tracker is not None and tracker.states is not None and not tracker.steps:
            tracker.cache.keep(tracker.states, tracker.hashes, min(tokens, tracker.prompt_tokens))

    def plan(self, requests: Mapping[str, Any], scheduled: Mapping[str, int]) -> StepPlan:
        margins = logits = False
        states: dict[str, None] = {}
        prefills, trackers, starts, unprojected = {}, {}, {}, []
        for name, tokens in scheduled.items():
            request = requests[name]
            tracker: Tracker | None = getattr(request, KEY, None)
            if tracker is None:
                continue
            trackers[name] = tracker
            if tracker.is_batched:
                margins, states[tracker.weights] = True, None
                continue
            margins, start = margins or tracker.is_reporting, request.num_computed_tokens
            if tracker.is_unprojected:
                unprojected.append(name)
            elif tracker.states is not None:
                states[tracker.weights] = None
            logits = logits or (tracker.is_detailed and tracker.ticket["logits"])
            if start >= tracker.prompt_tokens:
                continue
            if tracker.states is not None and not tracker.steps:
                starts[name] = start
            if read := tracker.ticket["attention"]:
                prefills[name] = PromptChunk(start, start + tokens, tracker.prompt_tokens, read)
        number = next(self._numbers)
        if trackers:
            self._in_flight[number] = trackers, starts
        return StepPlan(number, margins, logits, tuple(states), prefills, tuple(unprojected))

    def receive(
        self,
        plan: StepPlan,
        scheduled: Mapping[str, int],
        output: Any,
        requests: Mapping[str, Any],
    ) -> StepReports | None:
        """Before vLLM reads the workers' `output`."""
        if plan.number not in self._in_flight:
            return None
        (trackers, starts), batch = self._in_flight.pop(plan.number), output.req_ids
        measured: Measurements | None = getattr(batch, "measurements", None)
        if len(batch) != len(scheduled):
            # The workers have left requests out, so nothing says whose rows are whose.
            measured, batch = None, list(scheduled)
        places = dict(zip(batch, itertools.count()))
        by_weights = {} if measured is None else measured.states
        by_weights.update({name: each.sum(0) for name, each in by_weights.items() if each.ndim > 2})
        layout = measured and measured.layout
        tokens = layout.tokens if layout else list(map(scheduled.__getitem__, batch))
        ends = list(itertools.accumulate(tokens))
        for name, start in starts.items():
            tracker, place = trackers[name], places[name]
            rows = by_weights.get(tracker.weights)
            if rows is not None and not tracker.is_unprojected:
                rows = rows[ends[place] - tokens[place] : ends[place]]
            _keep_prompt(tracker, start, rows)
        sampled = {}
        # A read that failed does not say whether there were drafts.
        if layout or measured is None:
            sampled = dict(zip(output.req_ids, map(len, output.sampled_token_ids), strict=False))
            _cut_at_drafts(trackers, sampled, requests)
        if not layout:
            positions = None if ends[-1] == len(ends) else [end - 1 for end in ends]
            return StepReports(
                trackers, measured, Rows(places, range(len(ends) + 1), positions), {}
            )
        spans = zip(ends, layout.logits, strict=True)
        positions = [at for end, logits in spans for at in range(end - logits, end)]
        firsts = [0, *itertools.accumulate(layout.logits)]
        return StepReports(trackers, measured, Rows(places, firsts, positions), sampled)


def _cut_at_drafts(
    trackers: Mapping[str, Tracker], sampled: Mapping[str, int], requests: Mapping[str, Any]
) -> None:
    """An answer whose last token was a draft of this step needs no step more: vLLM cuts it."""
    for name, tracker in trackers.items():
        limit = tracker.max_tokens or 0
        if tracker.steps < limit < tracker.steps + sampled.get(name, 0) and name in requests:
            set_max_tokens(requests[name], limit)


def _keep_prompt(tracker: Tracker, start: int, rows: Floats | None) -> None:
    assert tracker.states is not None
    if rows is None or not np.isfinite(rows := rows[: tracker.prompt_tokens - start]).all():
        tracker.cache.forget(tracker.states, tracker.hashes, start)
        return
    tracker.cache.write(tracker.states, start, rows)
    # A connector stores blocks that the prefix cache may never hold.
    tracker.cache.keep(tracker.states, tracker.hashes, start + len(rows))
