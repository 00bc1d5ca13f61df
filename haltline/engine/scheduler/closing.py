"""One more decode step for an answer that ends at max_tokens. Its token is never sent.

A token's states come with the step after it. A prefill for the last one's would compute up to a
block again, and count as a request.
"""

from typing import Any


def can_take_a_step_more(request: Any, context: int) -> bool:
    """Not where that step would show: in how the answer ends, or to another server.

    Nor with logprobs, which vLLM 0.36 sends apart from the output that would be held.
    """
    params = request.sampling_params
    shows = params.repetition_detection or params.trace_decode_token_ids
    shows = shows or params.num_logprobs is not None
    has_room = request.num_prompt_tokens + request.max_tokens < context
    return bool(has_room and not shows and not request.kv_transfer_params)


def set_max_tokens(request: Any, tokens: int) -> None:
    request.max_tokens = request.sampling_params.max_tokens = tokens


def as_the_ending(last: Any, surplus: Any) -> Any:
    """The last token's output, as vLLM would have made it had it stopped there."""
    from vllm.v1.engine import FinishReason

    last.finish_reason = FinishReason.LENGTH
    last.events = [*(last.events or ()), *(surplus.events or ())] or None
    for name in ("spec_decode_metrics", "kv_transfer_params", "ec_transfer_params", "aux_objects"):
        # Only vLLM 0.36 has the last.
        if hasattr(surplus, name):
            setattr(last, name, getattr(surplus, name))
    return last
