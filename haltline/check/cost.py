"""Throughput with and without the monitor's reads, in one engine."""

import asyncio
import math
import time
from statistics import median

from haltline.engine.client.reader import Reader
from haltline.monitor.signals import Needs

_ROUNDS = 5


async def measure_cost(reader: Reader, ids: list[int], requests: int, tokens: int) -> str:
    """In words: the monitored share of the plain rate, and both rates."""
    from vllm import SamplingParams

    tokens = min(tokens, reader.engine.model_config.max_model_len - len(ids))
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)

    async def generate(number: int, monitored: bool) -> None:
        if monitored:
            await reader.generate(ids, params, Needs(math.inf, states=True))
            return
        prompt = {"type": "token", "prompt_token_ids": ids}
        async for _ in reader.stock_generate(prompt, params.clone(), f"plain-{number}"):
            pass

    async def rate(monitored: bool) -> float:
        began = time.perf_counter()
        await asyncio.gather(*(generate(number, monitored) for number in range(requests)))
        return requests * tokens / (time.perf_counter() - began)

    await rate(True)
    rates: dict[bool, list[float]] = {False: [], True: []}
    for number in range(_ROUNDS):
        # Each goes first in turn, so that a drift in the machine's speed favours neither.
        for monitored in (False, True) if number % 2 else (True, False):
            rates[monitored].append(await rate(monitored))
    ratios = [ours / plain for ours, plain in zip(rates[True], rates[False], strict=True)]
    return (
        f"{median(ratios):.3f} of the throughput without the reads ({min(ratios):.3f} to "
        f"{max(ratios):.3f} in {_ROUNDS} rounds): {median(rates[True]):.0f} against "
        f"{median(rates[False]):.0f} tokens a second, at {requests} requests"
    )
