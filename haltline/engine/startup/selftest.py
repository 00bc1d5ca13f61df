"""Real requests through the engine, before anything depends on it."""

import asyncio
from typing import Any

import numpy as np
import torch

from haltline.engine.client.reader import Reader
from haltline.engine.hooks import skip_unread_layers
from haltline.errors import SelfTestError
from haltline.monitor.frames import Frame, present
from haltline.monitor.margin import Margin
from haltline.monitor.signals import Needs
from haltline.probes.channels import CHANNELS, PROBE_ROWS, features

# The most ids that vLLM reports logprobs for in one request.
_LOGPROB_IDS = 128
_REMEDY = (
    "Check that this version of Haltline is installed wherever vLLM's workers run, and try "
    "without a custom --worker-cls, --scheduler-cls or --compilation-config."
)


async def check_measurements(reader: Reader, ids: list[int]) -> None:
    """`ids` is any harmless chat prompt."""
    for rank in engine_ranks(reader.engine):
        try:
            await _check_margin(reader, ids, rank)
            if reader.setup.taps.attention or reader.setup.taps.state_layers:
                await _check_prefill_reads(reader, ids, rank)
            if reader.setup.taps.state_layers:
                await _check_decode_states(reader, ids, rank)
        except ValueError as error:
            raise failure(str(error)) from error


async def check_skipping(reader: Reader, ids: list[int]) -> bool:
    """Whether the states stay the same when the layers past them are skipped."""
    states = []
    for on in (True, False) if reader.setup.taps.state_layers else ():
        await skip_unread_layers(reader.engine, on)
        frame = await reader.prefill(ids, Needs(states=True), cache_salt=f"skipping: {on}")
        states.append(present(frame.segments, "hidden states"))
    return bool(states) and np.allclose(states[0], states[1], atol=1e-3)


def engine_ranks(engine: Any) -> list[int | None]:
    parallel = engine.vllm_config.parallel_config
    if parallel.data_parallel_size == 1 or parallel.local_engines_only:
        return [None]
    return list(range(parallel.data_parallel_size))


def failure(cause: str) -> SelfTestError:
    return SelfTestError(f"The monitor's self-test failed: {cause}. {_REMEDY}")


async def _check_margin(reader: Reader, ids: list[int], rank: int | None) -> None:
    """Logprobs differ from logits by a constant, so vLLM's own give the same margin."""
    from vllm import SamplingParams

    taps = reader.setup.taps
    wanted = taps.lexicon.union
    logprobs = torch.zeros(1, wanted[-1] + 1)
    for start in range(0, len(wanted), _LOGPROB_IDS):
        some = wanted[start : start + _LOGPROB_IDS]
        params = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=some)
        frame, completion = await reader.generate(ids, params, data_parallel_rank=rank)
        if completion.logprobs:
            values = [completion.logprobs[0][id].logprob for id in some]
        else:
            values = await asyncio.gather(*(_forced_logprob(reader, ids, id, rank) for id in some))
        logprobs[0, some] = torch.tensor(values)
    expected = float(Margin(taps.lexicon, taps.top_k, logprobs.device)(logprobs))
    measured = float(frame.margins[0])
    # Separate passes differ by the rounding of the model's dtype.
    tolerance = 1e-3 if len(wanted) <= _LOGPROB_IDS and completion.logprobs else 0.25
    if not abs(measured - expected) <= tolerance:
        raise ValueError(f"the margin is {measured:.4f}, and vLLM's logprobs give {expected:.4f}")


async def _forced_logprob(reader: Reader, ids: list[int], token: int, rank: int | None) -> float:
    """While speculating, the V1 runner ignores logprob_token_ids."""
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=1, temperature=0, logprobs=0, allowed_token_ids=[token])
    _, completion = await reader.generate(ids, params, Needs(), data_parallel_rank=rank)
    return float(completion.logprobs[0][token].logprob)


async def _check_prefill_reads(reader: Reader, ids: list[int], rank: int | None) -> None:
    """Repeats whole blocks plus one token, the prompt that a CUDA graph could swallow."""
    config = reader.engine.vllm_config
    block = config.cache_config.block_size
    length = min((len(ids) // block + 1) * block + 1, config.model_config.max_model_len - 4)
    padded = (ids * (length // len(ids) + 1))[:length]
    first, again = [
        await reader.prefill(padded, check_keys=True, data_parallel_rank=rank) for _ in range(2)
    ]
    taps = reader.setup.taps
    if taps.attention:
        if first.attention is not None and np.isnan(first.attention).all():
            raise ValueError("the KV cache does not hold its keys in the layout that was expected")
        _compare(first, again, "attention")
    if taps.state_layers:
        _compare(first, again, "segments")

    placeholders = ids[-PROBE_ROWS:]
    for channel in (name for name in CHANNELS if name in reader.setup.probes):
        probed = await reader.probed(ids, channel, placeholders, data_parallel_rank=rank)
        unprobed = await reader.probed(ids, "rare_tokens", placeholders, data_parallel_rank=rank)
        if np.allclose(features(probed, channel), features(unprobed, channel), atol=1e-5):
            raise ValueError("inserting the probe's rows did not change the attention on them")


async def _check_decode_states(reader: Reader, ids: list[int], rank: int | None) -> None:
    """A decode step may run in a CUDA graph. Its states must be those that a prefill gives."""
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, frequency_penalty=2)
    frame, completion = await reader.generate(ids, params, data_parallel_rank=rank)
    decoded = present(frame.states, "hidden states for a decode step")
    longer = [*ids, *completion.token_ids[:-1]]
    prefill = await reader.prefill(longer, cache_salt="self-test", data_parallel_rank=rank)
    errors = np.abs(decoded - present(prefill.states, "hidden states")).mean(1)
    # Rounding differs between the two, but far less than one token differs from another.
    if not errors[-1] < errors[:-1].min() / 2:
        raise ValueError("a decode step's hidden states differ from a prefill's")


def _compare(first: Frame, again: Frame, name: str) -> None:
    fresh = present(getattr(first, name), name)
    cached = present(getattr(again, name), f"{name} for a repeated prompt")
    if np.abs(fresh - cached).mean() > 0.1 * np.abs(fresh).mean():
        raise ValueError(f"a repeated prompt gave different {name}")
