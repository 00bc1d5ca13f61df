"""Seeded clients of every temper, and what each of them saw."""

import asyncio
import json
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp

from haltline.server.protocols.form import ERROR_NOTICE, HALT_NOTICE
from tests.campaign.oracle import LONGEST, STEERING, TENANTS
from tests.rig.wire import WEATHER

KINDS = {"whole": 25, "stream": 35, "cancel": 12, "choices": 8, "tools": 8, "score": 10, "idle": 2}
_ENDINGS = {HALT_NOTICE: "halt", ERROR_NOTICE: "error"}
# A request that takes longer has hung.
_PATIENCE = aiohttp.ClientTimeout(total=600)


@dataclass
class Sent:
    number: int
    kind: str
    case: int
    tenant: str
    max_tokens: int
    # By choice: the tokens that came, and "halt", "error" or "done" if it ended.
    tokens: dict = field(default_factory=lambda: defaultdict(list))
    endings: dict = field(default_factory=dict)
    scored: dict | None = None
    status: int | None = None

    @property
    def choices(self):
        return range({"choices": 3, "score": 0}.get(self.kind, 1))

    def take(self, reply):
        for choice in reply.get("choices", ()):
            index, said = choice["index"], choice.get("delta") or choice.get("message") or {}
            self.tokens[index] += choice.get("token_ids") or ()
            if said.get("refusal"):
                self.endings[index] = _ENDINGS[said["refusal"]]
            elif choice.get("finish_reason") in ("stop", "length"):
                self.endings[index] = "done"


async def send_all(server, cases, numbers, at_once, kinds, *background):
    """Each of `background` is given the finished requests, and runs until the rest are."""
    finished, waiting = [], iter(numbers)

    async def client():
        for number in waiting:
            finished.append(await _send(session, server.model, cases, kinds, number))

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, timeout=_PATIENCE, connector=connector) as session:
        others = [asyncio.create_task(each(finished)) for each in background]
        await asyncio.gather(*(client() for _ in range(at_once)))
        for task in others:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
    return finished


async def _send(session, model, cases, kinds, number):
    rng = random.Random(number)
    (kind,), tenant = rng.choices(list(kinds), list(kinds.values())), rng.choice(list(TENANTS))
    sent = Sent(number, kind, rng.randrange(len(cases)), tenant, rng.randint(1, LONGEST))
    streams = kind not in ("whole", "score") and (kind != "choices" or rng.random() < 0.5)
    body = {"model": model, "messages": cases[sent.case].messages, "stream": streams}
    body |= {"request_id": str(number), "max_tokens": sent.max_tokens, "temperature": 0}
    body |= STEERING | {"return_token_ids": True}
    # The first misses the prefix cache, and the second asks the rig's scheduler for a preemption.
    (salt,) = rng.choices([str(number), "preempt", None], [25, 10, 65])
    body |= {"cache_salt": salt}
    body |= {"n": 3, "temperature": 1, "top_k": 1} if kind == "choices" else {}
    body |= {"tools": [WEATHER]} if kind == "tools" else {}
    path = "/score" if kind == "score" else "/v1/chat/completions"
    events = rng.choice([0, 1, 3]) if kind == "cancel" else -1
    # A server that is going down may refuse a connection, or drop it.
    with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
        async with session.post(path, json=body, headers={"x-api-key": tenant}) as reply:
            sent.status = reply.status
            if reply.status == 200 and kind == "score":
                (sent.scored,) = (await reply.json())["results"]
            elif reply.status == 200 and not streams:
                sent.take(await reply.json())
            elif reply.status == 200:
                await asyncio.sleep(rng.random() * (kind == "idle"))
                while events and (line := await reply.content.readline()):
                    if line.startswith(b"data: {"):
                        sent.take(json.loads(line[6:]))
                        events -= 1
    return sent
