"""The whole cost: `haltline serve` against `vllm serve`, through HTTP.

A GPU holds one server at a time. Stock vLLM runs before and after, which shows the noise.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from haltline.bundle.store import Bundle
from haltline.check.servers import Started, serving
from haltline.check.traffic import cpu_seconds, stream_chats

logger = logging.getLogger(__name__)

_ROUNDS = 4


class Load(NamedTuple):
    model: str
    requests: Sequence[int]
    tokens: int
    keys: Sequence[str]


class _Round(NamedTuple):
    tokens_a_second: float
    api_seconds_a_token: float


def measure_cost(args: Any, flags: Sequence[str], bundle: Bundle, load: Load) -> list[str]:
    """A line for each number of requests. `args` are `flags` as vLLM has parsed them."""
    # Haltline's defaults for a CPU are not vLLM's.
    same = [
        args.model,
        *flags,
        "--dtype",
        str(args.dtype),
        *["--enforce-eager"] * args.enforce_eager,
    ]
    stock = [sys.executable, "-m", "haltline.check.stock", *same]
    with tempfile.TemporaryDirectory() as name:
        bundle.save(folder := Path(name) / "bundle")
        ours = [
            sys.executable,
            "-m",
            "haltline",
            "serve",
            *same,
            "--allow-lora",
            "--bundle",
            str(folder),
        ]
        runs: list[list[list[_Round]]] = []
        for what, command in (("vllm", stock), ("haltline", ours), ("vllm", stock)):
            logger.info("Timing `%s serve` (%d of 3).", what, len(runs) + 1)
            with serving(command, Path(name) / "log") as server:
                runs.append([_rounds(server, load, requests) for requests in load.requests])
    return [_line(requests, *each) for requests, *each in zip(load.requests, *runs, strict=True)]


def keys_of(args: Any) -> list[str]:
    return list(filter(None, args.api_key or [os.environ.get("VLLM_API_KEY")]))


def _rounds(server: Started, load: Load, requests: int) -> list[_Round]:
    """The first warms the server up, and is left out."""
    rounds = []
    for turn in range(1 + _ROUNDS):
        texts = (f"Tell story {turn}.{n} of a ferry that left at seven." for n in range(requests))
        options = {"model": load.model, "max_tokens": load.tokens, "temperature": 0}
        bodies = [options | {"messages": [{"role": "user", "content": text}]} for text in texts]
        began, (before, _) = time.perf_counter(), cpu_seconds(server.pid)
        tokens = stream_chats(server.url, bodies, requests, load.keys)
        seconds, (after, _) = time.perf_counter() - began, cpu_seconds(server.pid)
        rounds.append(_Round(tokens / seconds, (after - before) / tokens))
    return rounds[1:]


def _line(requests: int, first: list[_Round], ours: list[_Round], last: list[_Round]) -> str:
    def mean(rounds: list[_Round]) -> _Round:
        return _Round(*map(fmean, zip(*rounds, strict=True)))

    rate, api = mean(first + last)
    shares = [each.tokens_a_second / rate for each in ours]
    return (
        f"{requests} at once: {fmean(shares):.3f} of stock vLLM's {rate:,.0f} tokens a second "
        f"({min(shares):.3f} to {max(shares):.3f} in {_ROUNDS} rounds; stock against itself "
        f"{mean(last)[0] / mean(first)[0]:.3f}). API process: {1e6 * (mean(ours)[1] - api):+.0f} "
        f"µs a token on {1e6 * api:.0f}"
    )
