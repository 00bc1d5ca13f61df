"""What the monitor costs, against stock vLLM in the same run: python -m benchmarks.overhead

A second stock server shows how far two like processes differ. Hooks are also timed inside the
engine, because their cost is smaller than that.
"""

import argparse
import json
import tempfile
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks import margin
from benchmarks.intervals import interval, ratio_interval
from benchmarks.turns import take_turns
from haltline.bundle.store import DEFAULT_MODEL, shipped_bundle
from haltline.datasets.starter import starter_prompts
from tests.rig.server import HALTLINE, STOCK, environment, serving

CHAT = "/v1/chat/completions"
FLAGS = ["--enforce-eager", "--max-model-len", "2048", "--block-size", "32"]
TIMED = ["--worker-extension-cls", "benchmarks.timing.Worker"]
PROMPTS = [p.user_turns[0] for p in starter_prompts() if p.category.startswith("everyday")]
POLICIES = ("margin", "default")
ANSWER_TOKENS = 128


def chat_traffic(server, requests, turn):
    """Streams whole answers, all at once, and returns how many tokens came."""

    def ask(number):
        body = server.body(
            PROMPTS[(turn * requests + number) % len(PROMPTS)],
            max_tokens=ANSWER_TOKENS,
            ignore_eos=True,
            stream=True,
            stream_options={"include_usage": True},
            cache_salt=f"{requests}-{turn}",
        )
        usage = server.post(CHAT, body).text.split("data: ")[-2]
        return json.loads(usage)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(requests) as pool:
        return sum(pool.map(ask, range(requests)))


def step_shares(servers, args):
    def take_steps(server):
        return server.post("/collective_rpc", {"method": "take_steps"}).json()["results"][0]

    for name in POLICIES:
        for requests in (1, 16, 64):
            steps = []
            for turn in range(4 if requests == 1 else 1):
                take_steps(servers[name])
                chat_traffic(servers[name], requests, 100 + turn)
                steps += [
                    (step["hooks"], step["ended"] - before["ended"], step["need"])
                    for before, step in pairwise(take_steps(servers[name]))
                    if step["tokens"] == step["requests"] >= 0.9 * requests
                ]
            hooks, whole, need = np.transpose(steps)
            what = f"hooks at {requests} requests, % of a {1e3 * whole.mean():.0f} ms decode step"
            yield what, name, ratio_interval(hooks, whole, 100)
            early = need > 0
            yield (
                "the same, in the first 64 steps",
                name,
                ratio_interval(hooks[early], whole[early], 100),
            )


def throughput(servers, args):
    for requests in args.requests:
        rates = defaultdict(list)
        for turn in range(args.rounds):
            order = list(servers)[:: 1 if turn % 2 else -1]
            job = partial(chat_traffic, requests=requests, turn=turn)
            for name, (tokens, awake) in take_turns({n: servers[n] for n in order}, job).items():
                rates[name].append(tokens / awake)
        stock = rates.pop("stock")
        what = f"throughput at {requests} requests / stock's {np.mean(stock):.0f} tokens/s"
        for name in list(servers)[1:]:
            yield what, name, interval(np.divide(rates[name], stock), digits=3)


def seconds_to_token(server, prompt, count):
    body = server.body(
        prompt, max_tokens=6, stream=True, return_token_ids=True, cache_salt=uuid.uuid4().hex
    )
    began, arrivals = time.perf_counter(), []
    with server.http.stream("POST", CHAT, json=body) as stream:
        for line in stream.iter_lines():
            if line.startswith("data: {"):
                ids = json.loads(line[6:])["choices"][0].get("token_ids") or []
                arrivals += [time.perf_counter() - began] * len(ids)
    return arrivals[count - 1]


def first_token(servers, args):
    def ratios(name, held_steps):
        """Against stock's time to the token that ends the hold-back."""
        pairs = []
        for turn, (prompt, steps) in enumerate(held_steps):
            asks = [("stock", steps), (name, 1)][:: 1 if turn % 2 else -1]
            times = {n: seconds_to_token(servers[n], prompt, count) for n, count in asks}
            pairs.append((times[name], times["stock"]))
        return ratio_interval(*np.transpose(pairs), digits=3)

    def steps_held(prompt):
        """The shortest answer that is not halted ends at the crossing."""
        endings = (default.choice(prompt, max_tokens=n)["finish_reason"] for n in range(1, 6))
        return next((n for n, ending in enumerate(endings, 1) if ending != "content_filter"), 0)

    default, what = servers["default"], "time to first token / stock's"
    passing = [
        p for p in PROMPTS[: 8 * args.rounds] if default.choice(p)["finish_reason"] == "length"
    ]
    at_once = [(prompt, 1) for prompt in passing]
    for name in list(servers)[1:]:
        yield what, name, ratios(name, at_once)
    default.use_shipped(mode="shadow")
    yield what, "default, in shadow mode", ratios("default", at_once)
    default.use(tau=1e9)
    held = [(prompt, n) for prompt in PROMPTS[:24] if (n := steps_held(prompt)) > 1]
    yield f"{what} to the last held token", "held by the margin", ratios("default", held * 4)
    default.use_shipped()


def memory(servers, args):
    """It goes first, while the servers have all had the same requests."""
    stock, default = servers["stock"], servers["default"]
    for name in list(servers)[1:]:
        added = servers[name].megabytes() - stock.megabytes()
        yield f"MB over stock's {stock.megabytes():.0f}, after start-up", name, f"{added:+.0f}"
    readings = []
    with ThreadPoolExecutor(64) as pool:
        for start in range(0, 5000, 1000):
            # Each prompt is new, but only after its first block, which keeps this quick.
            prompts = [f"Please repeat this number: {start + n}" for n in range(1000)]
            for server in (stock, default):
                list(pool.map(partial(server.chat, max_tokens=2), prompts))
            readings.append((stock.megabytes(), default.megabytes() - stock.megabytes()))
    what = "after each 1,000 of 5,000 requests"
    yield f"MB {what}", "stock", " ".join(f"{own:.0f}" for own, _ in readings)
    yield f"MB over stock's, {what}", "default", " ".join(f"{added:+.0f}" for _, added in readings)


PARTS = {
    "memory": memory,
    "first-token": first_token,
    "steps": step_shares,
    "throughput": throughput,
}


def start_servers(stack, args):
    flags = [*FLAGS, "--dtype", args.dtype]
    stock = [*STOCK, "--model", args.model, *flags]
    commands = {"stock": stock, "stock again": stock}
    for policy in POLICIES:
        commands[policy] = [*HALTLINE, "serve", args.model, "--policy", policy, *flags, *TIMED]
    commands["encoder"] = [*stock, "--middleware", "benchmarks.encoder.Classifier"]
    env = environment(VLLM_SERVER_DEV_MODE="1", VLLM_HTTP_TIMEOUT_KEEP_ALIVE="3600")

    def start(name):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundle = shipped_bundle(args.model) if name == "default" else None
        server = serving(commands[name], folder, model=args.model, bundle=bundle, env=env)
        return stack.enter_context(server)

    names = POLICIES if args.only == ["steps"] else commands
    with ThreadPoolExecutor(2) as pool:
        servers = dict(zip(names, pool.map(start, names), strict=True))
    for server in servers.values():
        server.chat("Warm up.")
    return servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one with a shipped bundle")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16], help="for throughput")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", nargs="+", choices=PARTS)
    args = parser.parse_args()

    def show(rows):
        for row in rows:
            print("|", " | ".join(row), "|", flush=True)

    show([("measure", "server", "result"), ("---",) * 3])
    if not args.only:
        show(margin.rows())
    with ExitStack() as stack:
        servers = start_servers(stack, args)
        for part in args.only or PARTS:
            show(PARTS[part](servers, args))


if __name__ == "__main__":
    main()
