"""What the cost benchmarks share: servers side by side, streams, and readings of both."""

import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.turns import take_turns
from haltline.check.traffic import cpu_seconds, stream_chats
from haltline.data.starter import starter_prompts
from tests.rig.server import environment, serving

CHAT = "/v1/chat/completions"
TIMED = ["--worker-extension-cls", "benchmarks.timing.Worker"]
PROMPTS = [p.user_turns[0] for p in starter_prompts() if p.category.startswith("everyday")]


def start_servers(stack, model, commands, bundles, **variables):
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"}

    def start(name):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [*commands[name], "--disable-uvicorn-access-log"]
        options = {"model": model, "bundle": bundles.get(name), "env": environment(**variables)}
        server = stack.enter_context(serving(command, folder, **options))
        server.keys = []
        server.chat("Warm up.")
        return server

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(commands, pool.map(start, commands), strict=True))


def streams(server, prompts, tokens, at_once=None, salt="none"):
    """Returns how many tokens came. A server's `keys` are used in turn."""

    bodies = [server.body(prompt, max_tokens=tokens, cache_salt=salt) for prompt in prompts]
    return stream_chats(server.url, bodies, at_once or len(prompts), server.keys)


def some_prompts(count, turn=0):
    return [PROMPTS[(turn * count + number) % len(PROMPTS)] for number in range(count)]


def rounds(servers, requests, tokens, count, waves=1, prompts=some_prompts):
    """By server, a row for each round: tokens a second, then each process's seconds a token."""
    rows = defaultdict(list)
    for turn in range(count):
        ordered = {name: servers[name] for name in list(servers)[:: 1 if turn % 2 else -1]}
        options = {"tokens": tokens, "at_once": requests, "salt": f"{requests}-{tokens}-{turn}"}
        job = partial(streams, prompts=prompts(requests * waves, turn), **options)
        before = {name: cpu_seconds(server.process.pid) for name, server in servers.items()}
        for name, (came, awake) in take_turns(ordered, job).items():
            spent = np.subtract(cpu_seconds(servers[name].process.pid), before[name])
            rows[name].append([came / awake, *spent / came])
    return {name: np.array(rows[name]) for name in servers}


def timed_steps(server, job):
    """Columns for each step of `job`: seconds in hooks, seconds in all, tokens and requests."""

    def take():
        return server.post("/collective_rpc", {"method": "take_steps"}).json()["results"][0]

    take()
    job()
    hooks, ends, tokens, requests = np.transpose(take())
    return np.array([hooks, np.diff(ends, prepend=np.nan), tokens, requests])


def print_table(rows):
    print("| measure | server | result |\n| --- | --- | --- |")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
