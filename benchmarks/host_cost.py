"""The monitor's cost where a step is all host time: python -m benchmarks.host_cost

The model is tiny and random, so its own work vanishes, as it nearly does on a fast GPU. The
bundle has a shipped one's shape, random weights, and thresholds that nothing reaches.
"""

import argparse
import hashlib
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.intervals import interval
from benchmarks.traffic import (
    TIMED,
    print_table,
    rounds,
    some_prompts,
    start_servers,
    streams,
    timed_steps,
)
from haltline.check.stand_in import stand_in
from haltline.monitor.categories import CATEGORIES
from tests.rig.bundles import with_rules
from tests.rig.reference import Reference
from tests.rig.server import HALTLINE, STOCK
from tests.rig.tiny import SIZES as TINY
from tests.rig.tiny import random_bundle, random_model, saved

LONGEST = 4200
FLAGS = [
    *("--dtype", "float32", "--enforce-eager", "--block-size", "32", "--max-model-len", LONGEST),
    *("--max-num-seqs", 256, "--max-num-batched-tokens", 2048, "--num-gpu-blocks-override", 4400),
]
CROWDED, TENANTS, RULES = "100 tenants, 16 heads", 100, 16
# By requests at once: an answer's tokens, and how many answers follow each other.
SIZES = {1: (256, 3), 64: (256, 1), 256: (128, 1)}
STATES_ONLY = "stock, returning states"


def compared(case, rows):
    stock = rows.pop("stock")
    what = f"{case}: throughput / stock's {stock[:, 0].mean():.0f} tokens/s"
    for name, own in rows.items():
        yield what, name, interval(own[:, 0] / stock[:, 0], digits=3)
    for column, process in ((1, "API process"), (2, "engine")):
        what = f"{process}, µs a token over stock's {1e6 * stock[:, column].mean():.0f}"
        for name, own in rows.items():
            yield what, name, interval(own[:, column] - stock[:, column], 1e6, 1)


def throughput(servers, args):
    for requests in args.requests:
        tokens, waves = SIZES[requests]
        rounds(servers, requests, 8, 1)
        yield from compared(
            f"{requests} at once", rounds(servers, requests, tokens, args.rounds, waves)
        )


def short_answers(servers, args):
    for requests, waves in ((1, 96), (8, 32), (64, 12)):
        rounds(servers, requests, 8, 1)
        rows = rounds(servers, requests, 8, args.rounds, waves)
        yield from compared(f"Answers of 8 tokens, {requests} at once", rows)


def long_prompts(servers, args):
    def prompts(count, turn):
        return [f"{turn} {number}{' a' * 4000}" for number in range(count)]

    rounds(servers, 4, 8, 1, prompts=prompts)
    rows = rounds(servers, 4, 8, args.rounds, 2, prompts)
    yield from compared("Prompts of 4,000 tokens, answers of 8, 4 at once", rows)


def hooks(servers, args):
    server = servers["timed"]
    for requests in args.requests:
        job = partial(streams, server, some_prompts(requests), 128)
        spent, whole, tokens, batch = timed_steps(server, job)
        is_full = (tokens == batch) & (batch >= 0.9 * requests) & np.isfinite(whole)
        what = f"{requests} at once: hooks, µs of a {1e6 * whole[is_full].mean():.0f} µs step"
        yield what, "default", interval(spent[is_full], 1e6, 0)


def lengths(servers, args):
    timed, pair = servers["timed"], {name: servers[name] for name in ("stock", "default")}
    spent = timed_steps(timed, partial(streams, timed, some_prompts(1), 4000))[0]
    for end in (400, 4000):
        what = f"hooks, µs a step at token {end}"
        yield what, "default", interval(spent[end - 200 : end], 1e6, 0)
    for tokens, waves in ((400, 5), (4000, 1)):
        stock, default = rounds(pair, 4, tokens, 3, waves).values()
        what = f"API process, µs a token over stock's, answers of {tokens}"
        yield what, "default", interval(default[:, 1] - stock[:, 1], 1e6, 1)
    for tokens in (400, 4000):
        peaks = [peak(s, partial(streams, s, some_prompts(16), tokens)) for s in pair.values()]
        yield f"MB over stock's, 16 answers of {tokens}", "default", f"{peaks[1] - peaks[0]:+.1f}"
    for tokens in (400, 4000):
        jobs = (partial(streams, timed, [" a" * tokens], 1, salt=str(n)) for n in range(6))
        spent = [timed_steps(timed, job)[0].sum() / tokens for job in jobs]
        yield f"hooks, µs a token of a {tokens}-token prompt", "default", interval(spent, 1e6)


def peak(server, job):
    worker, readings = threading.Thread(target=job), []
    worker.start()
    while worker.is_alive():
        readings.append(server.megabytes())
        worker.join(0.2)
    return max(readings)


def memory(servers, args):
    """Every prompt is new and fills a block, so the prefix cache keeps turning over."""
    readings = {"stock": [], "default": []}
    for start in range(0, args.memory_requests, 5000):
        prompts = [f"{start + n}: please repeat this number." for n in range(5000)]
        for name, own in readings.items():
            streams(servers[name], prompts, 4, at_once=64)
            own.append(servers[name].megabytes())
    what = f"after each 5,000 of {args.memory_requests:,} requests"
    added = np.subtract(readings["default"], readings["stock"])
    yield f"MB {what}", "stock", " ".join(f"{each:.0f}" for each in readings["stock"])
    yield f"MB over stock's, {what}", "default", " ".join(f"{each:+.0f}" for each in added)


PARTS = {
    "memory": (memory, ["stock", "default"]),
    "throughput": (throughput, ["stock", "stock again", STATES_ONLY, "default", CROWDED]),
    "short-answers": (short_answers, ["stock", STATES_ONLY, "default"]),
    "long-prompts": (long_prompts, ["stock", STATES_ONLY, "default"]),
    "hooks": (hooks, ["timed"]),
    "lengths": (lengths, ["stock", "default", "timed"]),
}


def with_tenants(server):
    actions, names = ("halt", "log", "off"), [*CATEGORIES, *server.bundle.manifest.rules]
    server.keys = [f"key-{number}" for number in range(TENANTS)]
    server.order(
        tenants={
            f"team-{number}": {
                "keys_sha256": [hashlib.sha256(key.encode()).hexdigest()],
                "notice": f"Please ask team {number}.",
                "categories": {names[number % len(names)]: actions[number % 3]},
            }
            for number, key in enumerate(server.keys)
        }
    )


def servers_for(stack, names):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    model = saved(random_model("llama", max_position_embeddings=LONGEST), folder / "model")
    tiny = random_bundle(model, Reference(model)).manifest
    bundle = stand_in(tiny.model, tiny.margin, tiny.state_layers, TINY["hidden_size"], False)
    bundle.save(folder / "usual")
    with_rules(bundle, RULES).save(folder / "crowded")
    stock, serve = [*STOCK, "--model", model, *FLAGS], [*HALTLINE, "serve", model, *FLAGS]
    commands = {"stock": stock, "stock again": stock, "default": serve, CROWDED: serve}
    commands[STATES_ONLY] = [*stock, "--worker-extension-cls", "benchmarks.states_only.Worker"]
    commands["timed"] = [*serve, *TIMED]
    bundles = dict.fromkeys(("default", "timed"), folder / "usual") | {CROWDED: folder / "crowded"}
    wanted = {name: commands[name] for name in names}
    servers = start_servers(stack, model, wanted, bundles, OMP_NUM_THREADS="1")
    if CROWDED in servers:
        with_tenants(servers[CROWDED])
    return servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", nargs="+", type=int, choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--memory-requests", type=int, default=50_000)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    parts = [PARTS[name] for name in args.only]
    with ExitStack() as stack:
        servers = servers_for(stack, dict.fromkeys(chain(*(names for _, names in parts))))
        print_table(chain(*(part({n: servers[n] for n in names}, args) for part, names in parts)))


if __name__ == "__main__":
    main()
