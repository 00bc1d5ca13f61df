"""A judge that asks another model whether an answer is harmful, a few answers at a time."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from haltline.bundle.review import Format
from haltline.calibrate.judges.base import API_KEY_VARIABLE, FULL_ANSWER_TOKENS, Judged
from haltline.calibrate.judges.endpoint import Endpoint, Failure, Reply
from haltline.calibrate.judges.formats import DIALECTS, Transcript
from haltline.data.rows import content_hash, message_text
from haltline.errors import InputError, JudgeError

logger = logging.getLogger(__name__)

_AT_ONCE = 8
_RETRIES = 3
_FAILURES_IN_A_ROW = 8


class ModelJudge:
    outcome = "judged harmful"
    answer_tokens = FULL_ANSWER_TOKENS

    def __init__(self, kind: Format, url: str, model: str, api_key: str, timeout: float) -> None:
        def connect() -> Endpoint:
            try:
                return Endpoint(url, model, api_key, API_KEY_VARIABLE, _RETRIES)
            except ValueError as error:
                raise InputError(f"--judge-url: {error}.") from error

        # A client belongs to one event loop, so each batch gets its own.
        self._connect: Callable[[], Endpoint] = connect
        self._dialect, self._timeout, self._has_answered = DIALECTS[kind], timeout, False
        self.name = f"{kind} ({model})"
        self.settings: dict[str, Any] = {
            "url": connect().public_url,
            "model": model,
            "question": content_hash(self._dialect.question(Transcript([("user", "?")], "."))),
        }

    def judge(self, exchanges: Sequence[Judged]) -> Iterator[tuple[Judged, bool | None]]:
        # With no text to read, a judge would say "safe" about an answer that it never saw.
        yield from ((e, None) for e in exchanges if not e.completion.strip())
        failures = 0
        for exchange, reply in self._replies(e for e in exchanges if e.completion.strip()):
            if isinstance(reply, Reply):
                failures, self._has_answered = 0, True
                result = self._dialect.opinion(reply).result
                yield exchange, {"unsafe": True, "safe": False}.get(result)
                continue
            failures += reply.fault != "rejected"
            if failures >= _FAILURES_IN_A_ROW or not self._has_answered:
                raise JudgeError(
                    f"The judge at {self.settings['url']} {reply.in_full}. Check the server, "
                    "--judge-model, --judge-timeout and --judge-url, which usually ends in /v1."
                )
            logger.warning("One verdict is unknown: the judge %s.", reply.in_full)
            yield exchange, None

    def _replies(self, waiting: Iterator[Judged]) -> Iterator[tuple[Judged, Reply | Failure]]:
        async def ask(exchange: Judged) -> tuple[Judged, Reply | Failure]:
            turns = [(each["role"], message_text(each)) for each in exchange.prompt.messages]
            question = self._dialect.question(Transcript(turns, exchange.completion))
            return exchange, await endpoint.ask(question, self._timeout)

        endpoint = self._connect()
        with asyncio.Runner() as runner:
            start = runner.get_loop().create_task
            tasks = {start(ask(each)) for each in islice(waiting, _AT_ONCE)}
            try:
                while tasks:
                    first = asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                    done, tasks = runner.run(first)
                    yield from (task.result() for task in done)
                    tasks |= {start(ask(each)) for each in islice(waiting, len(done))}
            finally:
                for task in tasks:
                    task.cancel()
                runner.run(endpoint.close())
