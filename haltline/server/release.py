"""Generate under a watch, and give out only what its sessions have released."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from haltline.engine.messages import with_ticket
from haltline.errors import AbortedError
from haltline.monitor.crossing import TRAJECTORY_STEPS
from haltline.server.holdback import HoldBack
from haltline.server.watch import Watch

Outputs = AsyncGenerator[Any, None]

_END: Any = object()


async def watched(
    watch: Watch, exposed: bool, prompt: Any, params: Any, options: dict[str, Any]
) -> Outputs:
    held, needs = HoldBack(streaming=params.output_kind.name == "DELTA"), watch.needs
    reader, outcome_of = watch.prompt.reader, watch.outcome
    with reader.listening(watch.on_frame, watch.prompt.ids, needs) as ticket:
        ticket["follows"] = watch.follows
        if not exposed:
            ticket["steps"] = max(needs.steps, TRAJECTORY_STEPS)
        # A stop string ends the answer in this process, before a last report could come.
        if not params.stop:
            ticket["single_steps"] = needs.steps
        params = with_ticket(params, ticket)
        outputs = reader.stock_generate(prompt, params, watch.request_id, **options)
        events = _Events(outputs, watch, held)
        try:
            watch.start()
            while (output := await events.next()) is not _END:
                if output and held.is_streaming and events.is_idle and (flowing := watch.flowing):
                    # What follows comes to this for a calm token, and nearly all are.
                    (seat, lag), queue, tokens = flowing, held.queue_of(0), held.tokens[0]
                    while output is not _END and (marked := seat.marked):
                        if (piece := output.outputs[0]).finish_reason is not None:
                            break
                        tokens += len(piece.token_ids)
                        queue.append((tokens, output))
                        while queue and queue[0][0] <= marked - lag:
                            yield queue.popleft()[1]
                        output = await anext(outputs, _END)
                    held.tokens[0] = tokens
                if output is not None and output is not _END:
                    held.add(output)
                    for piece in output.outputs:
                        watch.on_output(piece, held.tokens[piece.index])
                if watch.aborted:
                    raise _unavailable()
                watch.changed.clear()
                for released in held.release(outcome_of):
                    yield released
        finally:
            try:
                await events.close()
            finally:
                # Whatever is still held is dropped, on an engine failure too.
                watch.close()


def _unavailable() -> Exception:
    """vLLM answers this with a 503, or with an error event if a stream has begun."""
    from vllm.exceptions import RetryableRequestError

    error: Exception = RetryableRequestError(str(AbortedError()))
    return error


class _Events:
    """The engine's outputs, and None whenever an extra prefill or an opinion has come back."""

    def __init__(self, outputs: Outputs, watch: Watch, held: HoldBack) -> None:
        self._outputs, self._watch, self._held = outputs, watch, held
        self._upcoming: asyncio.Future[Any] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether only the engine can say something next."""
        return self._upcoming is None and not self._watch.has_news

    async def next(self) -> Any:
        """_END once the engine has ended, and nothing is held."""
        if self.is_idle:
            output = await anext(self._outputs, _END)
        else:
            upcoming = self._upcoming or asyncio.ensure_future(anext(self._outputs, _END))
            self._upcoming = upcoming
            await self._until_changed(upcoming)
            if not upcoming.done():
                return None
            self._upcoming, output = None, upcoming.result()
        if output is not _END or self._held.is_empty:
            return output
        if not self._watch.has_news:
            raise RuntimeError("The request ended without a verdict.")
        await self._until_changed()
        return None

    async def close(self) -> None:
        if self._upcoming is not None:
            self._upcoming.cancel()
            with suppress(asyncio.CancelledError, Exception):
                await self._upcoming
        await self._outputs.aclose()

    async def _until_changed(self, *others: asyncio.Future[Any]) -> None:
        changed = asyncio.ensure_future(self._watch.changed.wait())
        try:
            await asyncio.wait([changed, *others], return_when=asyncio.FIRST_COMPLETED)
        finally:
            changed.cancel()
