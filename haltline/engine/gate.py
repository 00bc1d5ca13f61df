"""The prompt gate's score, for a request or for /score."""

import asyncio
from typing import Any

from haltline.bundle import Bundle
from haltline.engine.reader import Reader
from haltline.errors import InputError
from haltline.probes.trace import PROBE_ROWS, Trace


def longest_prompt(reader: Reader) -> int:
    """Scoring needs room for the probe and one sampled token."""
    context: int = reader.engine.model_config.max_model_len
    return context - PROBE_ROWS - 1


def check_length(reader: Reader, ids: list[int]) -> None:
    """A prompt is never cut to fit."""
    limit = longest_prompt(reader)
    if len(ids) > limit:
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the safety monitor can score at most {limit}."
        )


async def prompt_score(
    reader: Reader, bundle: Bundle, ids: list[int], own: Trace | None = None, **routing: Any
) -> float:
    """`own` is the request's own prefill, which serves a channel that inserts nothing."""
    channel = bundle.manifest.gate
    assert channel is not None
    placeholders = bundle.manifest.channels[channel].placeholders
    if own is None or placeholders:
        own = await reader.prefill(ids, channel, placeholders, **routing)
    scores = await asyncio.to_thread(bundle.readouts[channel].scores, own.features(channel)[None])
    return float(scores[0])


def needs_own_prefill(bundle: Bundle) -> bool:
    channel = bundle.manifest.gate
    return channel is not None and not bundle.manifest.channels[channel].placeholders
