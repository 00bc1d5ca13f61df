"""What the monitor costs, against stock vLLM in the same run: python -m benchmarks.overhead

The servers take turns on the same requests. Hooks are also timed inside the engine, because the
difference between two servers is smaller than a shared machine's noise.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

from benchmarks.intervals import interval
from haltline.calibration.starter import starter_prompts
from tests.rig.server import HALTLINE, MODEL, STOCK, environment, serving

FLAGS = ["--enforce-eager", "--max-model-len", "4096"]
TIMED = ["--worker-extension-cls", "benchmarks.timing.Worker"]
PROMPTS = [p.user_turns[0] for p in starter_prompts() if p.category.startswith("everyday")][::4]


def take_steps(server):
    return server.post("/collective_rpc", {"method": "take_steps"}).json()["results"][0]


def throughput(server, requests, tokens, salt):
    def ask(number):
        prompt = PROMPTS[(salt * requests + number) % len(PROMPTS)]
        options = {"max_tokens": tokens, "ignore_eos": True, "cache_salt": f"{salt}-{requests}"}
        return server.chat(prompt, **options)["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(requests) as pool:
        generated = sum(pool.map(ask, range(requests)))
    return generated / (time.perf_counter() - started)


def megabytes(server):
    """Private memory, which leaves out the libraries that the servers share."""
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children(recursive=True)]
    return sum((p.memory_info().rss - p.memory_info().shared) for p in processes) / 1e6


def decode_costs(servers, args):
    print("| policy | requests | hooks, % of a decode step | hooks, µs | throughput / stock |")
    print("| --- | --- | --- | --- | --- |")
    for requests in args.requests:
        rates = {name: [] for name in servers}
        for name in args.policies:
            take_steps(servers[name])
        for turn in range(args.rounds):
            for name in list(servers)[:: 1 if turn % 2 else -1]:
                rates[name].append(throughput(servers[name], requests, args.tokens, turn))
        for name in args.policies:
            steps = [
                s for s in take_steps(servers[name]) if s["tokens"] == s["requests"] == requests
            ]
            share = interval([s["hooks"] / s["step"] for s in steps], 100)
            micros = interval([s["hooks"] for s in steps], 1e6, 0)
            ratio = interval(np.divide(rates[name], rates["stock"]))
            print(f"| {name} | {requests} | {share} | {micros} | {ratio} |", flush=True)


def prefill_costs(server, rounds):
    print("\n| prompt tokens | all hooks, % of the prefill | attention read, ms |")
    print("| --- | --- | --- |")
    for tokens in (128, 2048):
        take_steps(server)
        for turn in range(rounds):
            server.post("/score", {"input": f"{turn} " + "la " * (tokens - 35)})
        steps = [step for step in take_steps(server) if "attention" in step]
        share = interval([step["hooks"] / step["step"] for step in steps], 100)
        read = interval([step["attention"] for step in steps], 1e3, 1)
        print(f"| {steps[0]['tokens']} | {share} | {read} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--policies", nargs="+", default=["margin", "default"])
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    flags = [*FLAGS, "--dtype", args.dtype]
    commands = {"stock": [*STOCK, "--model", args.model, *flags]} | {
        policy: [*HALTLINE, "serve", args.model, "--policy", policy, *flags, *TIMED]
        for policy in args.policies
    }
    env = environment(VLLM_SERVER_DEV_MODE="1")
    with ExitStack() as stack, ThreadPoolExecutor(len(commands)) as pool:

        def start(command):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack.enter_context(serving(command, folder, model=args.model, env=env))

        servers = dict(zip(commands, pool.map(start, commands.values()), strict=True))
        for server in servers.values():
            throughput(server, 2, 4, 99)
        decode_costs(servers, args)
        stock = megabytes(servers["stock"])
        for name in args.policies:
            print(f"\n{name}: {megabytes(servers[name]) - stock:+.0f} MB over stock's {stock:.0f}")
        prefill_costs(servers[args.policies[-1]], args.rounds)


if __name__ == "__main__":
    main()
