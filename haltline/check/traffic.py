"""Streamed chat requests, and the processor time that a server spends on them."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import aiohttp
import psutil


def stream_chats(
    url: str, bodies: Sequence[dict[str, Any]], at_once: int, keys: Sequence[str] = ()
) -> int:
    """How many tokens came. Each answer runs to its `max_tokens`, and `keys` are used in turn."""
    options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}

    async def ask(session: aiohttp.ClientSession, number: int, body: dict[str, Any]) -> int:
        headers = {"Authorization": f"Bearer {keys[number % len(keys)]}"} if keys else {}
        async with session.post(
            "/v1/chat/completions", json=body | options, headers=headers
        ) as reply:
            content = await reply.read()
        last = content.split(b"data: ")[-2:][0]
        if not reply.ok or b'"usage"' not in last or b'"content_filter"' in content:
            raise ValueError(f"a request got no whole answer: {content[-300:].decode('latin-1')}")
        return int(json.loads(last)["usage"]["completion_tokens"])

    async def ask_all() -> int:
        connector, timeout = aiohttp.TCPConnector(limit=at_once), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
            return sum(await asyncio.gather(*(ask(session, *each) for each in enumerate(bodies))))

    return asyncio.run(ask_all())


def cpu_seconds(pid: int) -> tuple[float, float]:
    """Of a server's API processes, and of its engines and workers."""
    parent, spent = psutil.Process(pid), [0.0, 0.0]
    for process in (parent, *parent.children(recursive=True)):
        is_engine = any(part in process.name() for part in ("Engine", "Worker"))
        spent[is_engine] += sum(process.cpu_times()[:2])
    return spent[0], spent[1]
