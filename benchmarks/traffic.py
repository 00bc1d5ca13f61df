"""What the cost benchmarks share: servers side by side, streams, and readings of both."""

import asyncio
import json
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from benchmarks.turns import take_turns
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

    async def ask(session, number, prompt):
        options = {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": salt}
        body = server.body(prompt, max_tokens=tokens, ignore_eos=True, **options)
        headers = {"x-api-key": server.keys[number % len(server.keys)]} if server.keys else {}
        async with session.post(CHAT, json=body, headers=headers) as reply:
            usage = (await reply.read()).split(b"data: ")[-2]
        return json.loads(usage)["usage"]["completion_tokens"]

    async def ask_all():
        async with aiohttp.ClientSession(
            server.url,
            connector=aiohttp.TCPConnector(limit=at_once or len(prompts)),
            timeout=aiohttp.ClientTimeout(),
            raise_for_status=True,
        ) as session:
            return sum(await asyncio.gather(*(ask(session, *each) for each in enumerate(prompts))))

    return asyncio.run(ask_all())


def some_prompts(count, turn=0):
    return [PROMPTS[(turn * count + number) % len(PROMPTS)] for number in range(count)]


def cpu_seconds(server):
    """Of the API process, and of the engine."""
    api = psutil.Process(server.process.pid)
    spent = [sum(each.cpu_times()[:2]) for each in (api, *api.children(recursive=True))]
    return np.array([spent[0], sum(spent[1:])])


def rounds(servers, requests, tokens, count, waves=1):
    """By server, a row for each round: tokens a second, then each process's seconds a token."""
    rows = defaultdict(list)
    for turn in range(count):
        ordered = {name: servers[name] for name in list(servers)[:: 1 if turn % 2 else -1]}
        options = {"tokens": tokens, "at_once": requests, "salt": f"{requests}-{tokens}-{turn}"}
        job = partial(streams, prompts=some_prompts(requests * waves, turn), **options)
        before = {name: cpu_seconds(server) for name, server in servers.items()}
        for name, (came, awake) in take_turns(ordered, job).items():
            rows[name].append([came / awake, *(cpu_seconds(servers[name]) - before[name]) / came])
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
