"""What the monitor costs on a real model, beside stock vLLM: python -m benchmarks.overhead

A second stock server shows how far two like processes differ. Hooks are also timed inside the
engine, because their cost is smaller than that.
"""

import argparse
import json
import time
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.intervals import interval, ratio_interval
from benchmarks.traffic import (
    CHAT,
    PROMPTS,
    TIMED,
    print_table,
    rounds,
    some_prompts,
    start_servers,
    streams,
    timed_steps,
)
from haltline.bundle.store import DEFAULT_MODEL, shipped_bundle
from tests.rig.server import HALTLINE, STOCK

FLAGS = ["--enforce-eager", "--max-model-len", "2048", "--block-size", "32"]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}


def step_shares(servers, args):
    server = servers["timed"]
    for requests in args.requests:
        job = partial(streams, server, some_prompts(requests), args.tokens)
        hooks, whole, tokens, batch = timed_steps(server, job)
        is_full = (tokens == batch) & (batch >= 0.75 * requests) & np.isfinite(whole)
        hooks, whole = hooks[is_full], whole[is_full]
        what = f"{requests} at once: hooks, % of a {1e3 * whole.mean():.0f} ms decode step"
        yield what, "default", ratio_interval(hooks, whole, 100)


def throughput(servers, args):
    for requests in args.requests:
        rows = rounds(servers, requests, args.tokens, args.rounds)
        stock = rows.pop("stock")[:, 0]
        what = f"{requests} at once: throughput / stock's {stock.mean():.0f} tokens/s"
        for name, own in rows.items():
            yield what, name, interval(own[:, 0] / stock, digits=3)


def arrivals(server, prompt):
    """The seconds to each of an answer's first tokens."""
    body = server.body(
        prompt, max_tokens=4, stream=True, return_token_ids=True, cache_salt=uuid.uuid4().hex
    )
    began, seconds = time.perf_counter(), []
    with server.http.stream("POST", CHAT, json=body) as stream:
        for line in stream.iter_lines():
            if line.startswith("data: {"):
                ids = json.loads(line[6:])["choices"][0].get("token_ids") or []
                seconds += [time.perf_counter() - began] * len(ids)
    return seconds


def first_token(servers, args):
    names, rows = list(servers), []
    for turn, prompt in enumerate(PROMPTS[:48]):
        times = {name: arrivals(servers[name], prompt) for name in names[:: 1 if turn % 2 else -1]}
        # A halted answer has no first token.
        if all(len(each) == 4 for each in times.values()):
            rows.append([times["stock"][1], *(times[name][0] for name in names)])
    second, first, *others = np.transpose(rows)
    for name, own in zip(names[1:], others, strict=True):
        what = "first token, in steps after stock's"
        yield what, name, ratio_interval(own - first, second - first)


PARTS = {"first-token": first_token, "steps": step_shares, "throughput": throughput}


def measure(args):
    flags = [*FLAGS, "--dtype", args.dtype]
    flags += ["--speculative-config", json.dumps(NGRAM)] * args.ngram
    stock = [*STOCK, "--model", args.model, *flags]
    commands = {"stock": stock, "default": [*HALTLINE, "serve", args.model, *flags]}
    if not args.ngram:
        commands["stock again"] = stock
        commands["encoder"] = [*stock, "--middleware", "benchmarks.encoder.Classifier"]
    bundles = dict.fromkeys(("default", "timed"), args.bundle or shipped_bundle(args.model))
    parts = args.only or (["throughput"] if args.ngram else PARTS)
    # The timer has a cost of its own, so it gets a server of its own.
    timed = {"timed": [*commands["default"], *TIMED]}
    for wanted, own in ((commands, ("first-token", "throughput")), (timed, ("steps",))):
        if chosen := [part for part in own if part in parts]:
            with ExitStack() as stack:
                servers = start_servers(stack, args.model, wanted, bundles)
                for part in chosen:
                    yield from PARTS[part](servers, args)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--bundle", type=Path, help="default: the model's shipped one")
    # A CPU that only emulates bfloat16 is several times slower in it.
    is_native = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    parser.add_argument("--dtype", default="auto" if is_native else "float32")
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--tokens", type=int, default=512, help="of each answer")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--ngram", action="store_true", help="with n-gram speculation in both")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    print_table(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
