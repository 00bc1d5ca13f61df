"""When a reply gets a keep-alive. The ticks are given by hand, so nothing here is timed."""

import asyncio
import json

import pytest

from haltline.server.exchange import Exchange
from haltline.server.refusal import RefusalError

BEAT, EVENT, TICK, REFUSE = b": keep-alive\n\n", b"data: {}\n\n", "tick", "refuse"


def sent(steps, kind=b"text/event-stream"):
    async def run():
        exchange = Exchange("/v1/responses", collect, lambda _: None)
        headers = [(b"content-type", kind)]
        await exchange.send({"type": "http.response.start", "status": 200, "headers": headers})
        for step in steps:
            if step == TICK:
                exchange.tick()
            elif step == REFUSE:
                await exchange.refuse(RefusalError(503, "Stopped."))
            else:
                await exchange.send({"type": "http.response.body", "body": step, "more_body": True})
            await asyncio.sleep(0)

    async def collect(message):
        bodies.append(message.get("body"))

    bodies = []
    asyncio.run(run())
    return list(filter(None, bodies))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([TICK, EVENT, TICK, EVENT, TICK], [EVENT, EVENT]),
        ([EVENT, TICK, TICK, TICK, EVENT, TICK], [EVENT, BEAT, BEAT, EVENT]),
        # What is held back reaches the exchange as an empty body.
        ([TICK, b"", TICK], [BEAT]),
    ],
)
def test_only_a_silent_stream_gets_one(steps, expected):
    assert sent(steps) == expected
    assert BEAT not in sent(steps, b"application/json")


def test_it_takes_no_sequence_number_and_never_follows_the_end():
    *before, error = sent([EVENT, TICK, TICK, REFUSE, TICK, TICK])
    assert before == [EVENT, BEAT]
    assert json.loads(error.partition(b"data: ")[2])["sequence_number"] == 1
