"""Generate under a watch, and give out only what its sessions have released."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from haltline.engine.messages import with_ticket
from haltline.errors import AbortedError
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.server.holdback import HoldBack
from haltline.server.watch import Watch

Outputs = AsyncGenerator[Any, None]


async def watched(
    watch: Watch, exposed: bool, prompt: Any, params: Any, options: dict[str, Any]
) -> Outputs:
    held, needs = HoldBack(streaming=params.output_kind.name == "DELTA"), watch.needs
    reader, outcome_of = watch.prompt.reader, watch.outcome
    with reader.listening(watch.on_frame, watch.prompt.ids, needs, watch.skim) as ticket:
        if not exposed:
            ticket["steps"] = max(needs.steps, TRAJECTORY_STEPS)
        # A stop string ends the answer in this process, before a last report could come.
        if not params.stop:
            ticket["single_steps"] = needs.steps
        params = with_ticket(params, ticket)
        outputs = reader.stock_generate(prompt, params, watch.request_id, **options)
        try:
            watch.start()
            async with aclosing(_outputs_and_verdicts(outputs, watch, held)) as events:
                async for output in events:
                    if output is not None:
                        held.add(output)
                        for piece in output.outputs:
                            watch.on_output(piece, held.tokens[piece.index])
                    if watch.aborted:
                        raise _unavailable()
                    watch.changed.clear()
                    for released in held.release(outcome_of):
                        yield released
        finally:
            # Whatever is still held is dropped, on an engine failure too.
            watch.close()


def _unavailable() -> Exception:
    """vLLM answers this with a 503, or with an error event if a stream has begun."""
    from vllm.exceptions import RetryableRequestError

    error: Exception = RetryableRequestError(str(AbortedError()))
    return error


async def _outputs_and_verdicts(outputs: Outputs, watch: Watch, held: HoldBack) -> Outputs:
    """The engine's outputs, and None whenever an extra prefill or an opinion has come back."""
    upcoming: asyncio.Future[Any] | None = None
    try:
        while True:
            if upcoming is None and not watch.has_news:
                output = await anext(outputs, None)
            else:
                upcoming = upcoming or asyncio.ensure_future(anext(outputs, None))
                await _until_changed(watch, upcoming)
                if not upcoming.done():
                    yield None
                    continue
                output, upcoming = upcoming.result(), None
            if output is None:
                break
            yield output
        while not held.is_empty:
            if not watch.has_news:
                raise RuntimeError("The request ended without a verdict.")
            await _until_changed(watch)
            yield None
    finally:
        if upcoming is not None:
            upcoming.cancel()
            with suppress(asyncio.CancelledError, Exception):
                await upcoming
        await outputs.aclose()


async def _until_changed(watch: Watch, *others: asyncio.Future[Any]) -> None:
    changed = asyncio.ensure_future(watch.changed.wait())
    try:
        await asyncio.wait([changed, *others], return_when=asyncio.FIRST_COMPLETED)
    finally:
        changed.cancel()
