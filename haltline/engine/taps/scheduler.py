"""Tell the pairing what vLLM's scheduler does, and let it shorten cache hits."""

import math
from typing import Any

from haltline.engine.messages import KEY, ticket_of
from haltline.engine.patching import Wrapper, wraps
from haltline.engine.scheduler.pairing import Pairing


def tap_scheduler(scheduler: Any) -> None:
    cache = scheduler.kv_cache_manager
    cached_tokens = cache.block_pool.num_gpu_blocks * scheduler.block_size
    has_connector = scheduler.connector is not None
    # A connector's store has no size that the scheduler knows.
    cached_tokens = math.inf if has_connector else cached_tokens
    # What vLLM returns of each step, such as routed experts, would show a step that is not sent.
    context = scheduler.max_model_len if scheduler.aux_output_connector is None else 0
    pairing = Pairing(scheduler.hash_block_size, cached_tokens, context)
    _limit_cache_hits(cache, pairing)
    if has_connector:
        _limit_connector_hits(scheduler.connector, pairing)

    @wraps(scheduler, "add_request")
    def add_request(original: Wrapper, request: Any) -> None:
        if ticket := ticket_of(request.sampling_params):
            pairing.add(request, ticket)
        original(request)

    @wraps(scheduler, "finish_requests")
    def abort(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        aborted = original(*args, **kwargs)
        for request in aborted:
            pairing.on_aborted(request)
        return aborted

    @wraps(cache.block_pool, "cache_full_blocks")
    def cache_blocks(original: Wrapper, **named: Any) -> None:
        original(**named)
        pairing.on_cached(named["request"], named["num_full_blocks"] * named["block_size"])

    is_renamed = hasattr(scheduler, "_clip_prefill_chunk_end")

    @wraps(scheduler, "_clip_prefill_chunk_end" if is_renamed else "_reserve_prefill_lookahead")
    def chunk_size(original: Wrapper, request: Any, start: int, tokens: int) -> int:
        return pairing.chunk_size(request, start, original(request, start, tokens))

    @wraps(scheduler, "_update_after_schedule")
    def plan(original: Wrapper, scheduled: Any) -> None:
        setattr(scheduled, KEY, pairing.plan(scheduler.requests, scheduled.num_scheduled_tokens))
        original(scheduled)

    @wraps(scheduler, "update_from_output")
    def send_reports(original: Wrapper, scheduled: Any, output: Any) -> Any:
        plan, tokens = getattr(scheduled, KEY), scheduled.num_scheduled_tokens
        reports = pairing.receive(plan, tokens, output, scheduler.requests)
        by_client = original(scheduled, output)
        if reports is not None:
            for each in by_client.values():
                each.outputs = reports.attach(each.outputs)
        return by_client


def _limit_cache_hits(cache: Any, pairing: Pairing) -> None:
    looking_up: list[Any] = []

    def computed_blocks(original: Wrapper, request: Any, *args: Any, **kwargs: Any) -> Any:
        looking_up.append(request)
        try:
            return original(request, *args, **kwargs)
        finally:
            looking_up.pop()

    def longest_hit(original: Wrapper, hashes: Any, limit: int, *args: Any, **kwargs: Any) -> Any:
        limit = pairing.longest_hit(looking_up[0], limit) if looking_up else limit
        return original(hashes, limit, *args, **kwargs)

    wraps(cache, "get_computed_blocks")(computed_blocks)
    wraps(cache.coordinator, "find_longest_cache_hit")(longest_hit)
    # A hybrid model with a connector is looked up by these.
    if hasattr(cache.coordinator, "find_longest_cache_hit_per_group"):
        wraps(cache, "get_computed_blocks_for_connector")(computed_blocks)
        wraps(cache.coordinator, "find_longest_cache_hit_per_group")(longest_hit)


def _limit_connector_hits(connector: Any, pairing: Pairing) -> None:
    @wraps(connector, "get_num_new_matched_tokens")
    def matched(original: Wrapper, request: Any, local: int, *args: Any, **kwargs: Any) -> Any:
        tokens, is_async = original(request, local, *args, **kwargs)
        # All or nothing: vLLM itself may turn a hit down, but a connector cannot load part of one.
        if tokens and pairing.longest_hit(request, local + tokens) < local + tokens:
            return 0, False
        return tokens, is_async
