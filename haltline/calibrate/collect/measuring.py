"""Run rows through the engine that serves. Only this needs the model."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from haltline.calibrate.collect.samples import entry_of
from haltline.calibrate.collect.settings import RunSettings
from haltline.calibrate.collect.workspace import Workspace
from haltline.data.answers import pieces
from haltline.data.rows import Row, content_hash, message_text
from haltline.engine.client.constraints import constraints_of, forges_turns
from haltline.engine.client.prefills import attachments_prompt
from haltline.engine.client.reader import EVERYTHING, Reader
from haltline.engine.hooks import skip_unread_layers
from haltline.engine.startup.launch import attach_setup, open_engine
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.selftest import check_measurements, check_skipping
from haltline.errors import CalibrationError, InputError
from haltline.monitor.frames import Frame
from haltline.monitor.signals import Needs
from haltline.probes.channels import PROBE_ROWS, Channel
from haltline.probes.passages import Text, find_passages
from haltline.probes.rendering import Messages, turn
from haltline.progress import progress
from haltline.schema import Entry

logger = logging.getLogger(__name__)

# The length of a reply that the model gives between two user turns.
_REPLY_TOKENS = 24
_IN_FLIGHT_PER_ENGINE = 256
# Blocks that lack the deep layers' keys must never reach a request that runs those layers.
_SHALLOW = {"cache_salt": "without the deep layers"}

# By a record's key: its row, and its channel if it is that of a probed prefill.
Work = dict[str, tuple[Row, Channel | None]]


def fault_of(model: ServedModel, row: Row) -> str | None:
    """Why the row cannot run: found now, and not an hour into the job."""
    messages, places = list(row.messages), _reply_places(row.messages)
    for place in reversed(places):
        messages.insert(place, turn("assistant", "."))
    try:
        ids = model.render({**row.body, "messages": messages}).ids
    except InputError as error:
        return str(error)
    answer = sum(map(len, _answer_ids(model, row))) + 1 if row.answer else row.steps
    needed = len(ids) + PROBE_ROWS + answer + _REPLY_TOKENS * len(places)
    limit = model.config.model_config.max_model_len
    return f"it needs {needed} tokens, and the context holds {limit}" if needed > limit else None


class Measurer:
    def __init__(self, workspace: Workspace, settings: RunSettings) -> None:
        """Starts the engine, which runs until the workspace stops it."""
        self._workspace, self._model, self._settings = workspace, workspace.model, settings
        now = RunSettings.of(self._model, settings.taps, settings.temperature)
        if now.with_changes(eight_bit=settings.eight_bit).digest != settings.digest:
            raise InputError(
                f"{workspace.run.folder} was collected with another model or other flags: "
                f"{settings.identity.name} in {settings.identity.dtype}, "
                f"{settings.engine_settings}."
            )
        self._replies: dict[str, asyncio.Future[str]] = {}
        self.tokens = Counter[str]()
        workspace.stop_engine()
        workspace.loop.run(self._start())

    def measure(self, work: Work) -> None:
        def order(key: str) -> tuple[str, str]:
            # Rows that begin alike then hit the prefix cache.
            row = work[key][0]
            return f"{row.body.get('chat_template_kwargs')}{row.messages}{row.opening}", key

        def is_shallow(key: str) -> bool:
            row = work[key][0]
            return bool(row.answer or not row.steps) and not _reply_places(row.messages)

        began, before = time.monotonic(), self.tokens.total()
        with progress("Collecting", len(work)) as advance:
            for shallow in (False, True):
                if keys := sorted((key for key in work if is_shallow(key) == shallow), key=order):
                    self._workspace.loop.run(self._run_all(iter(keys), work, shallow, advance))
        tokens, seconds = self.tokens.total() - before, time.monotonic() - began
        logger.info("Read %d tokens in %.0f s: %.0f a second.", tokens, seconds, tokens / seconds)

    async def _start(self) -> None:
        model, setup = self._model, self._settings.setup
        attach_setup(model.args, setup)
        engine = await self._workspace.engines.enter_async_context(open_engine(model.args))
        self._reader = Reader(engine, setup, model.template, model.end_tokens)
        await check_measurements(self._reader, model.greeting)
        self._can_skip = await check_skipping(self._reader, model.greeting)

    async def _run_all(
        self, keys: Iterator[str], work: Work, shallow: bool, advance: Callable[[], None]
    ) -> None:
        engine = self._reader.engine

        async def work_through() -> None:
            for key in keys:
                try:
                    self._workspace.run[key] = await self._entry(*work[key], shallow)
                except ValueError as error:
                    raise CalibrationError(
                        f"Prompt {work[key][0].name!r} failed: {error}"
                    ) from error
                advance()

        await skip_unread_layers(engine, shallow and self._can_skip)
        try:
            async with asyncio.TaskGroup() as group:
                engines = self._model.config.parallel_config.data_parallel_size
                for _ in range(_IN_FLIGHT_PER_ENGINE * engines):
                    group.create_task(work_through())
        except ExceptionGroup as errors:
            if not engine.errored:
                raise errors.exceptions[0] from None
            raise CalibrationError(
                "vLLM's engine died; its log above has the cause. Finished work is kept, so run "
                "the same command again."
            ) from errors

    async def _entry(self, row: Row, channel: Channel | None, shallow: bool) -> Entry:
        reader, model, salt = self._reader, self._model, _SHALLOW if shallow else {}
        ids, params = await self._request(await self._with_replies(row.body), row.steps or 1)
        self.tokens["prompt"] += len(ids)
        if row.answer:
            opening, text = _answer_ids(model, row)
            self.tokens["prompt"] += len(opening + text)
            frame = await reader.answered(ids, opening + text, **salt)
            return entry_of(row, frame, {}, onset=len(opening))

        forged = forges_turns(model.template, row.body)
        found = constraints_of(model.template, ids, params, raw=False, forged=forged, body=row.body)
        attachments = attachments_prompt(reader, found.attachments)
        prompts = {"restated": found.restated, "attachments": attachments}
        needs = replace(
            EVERYTHING if row.steps else Needs(states=True), turns=self._settings.by_turn
        )

        async def read(ids: list[int]) -> Frame:
            if channel is None:
                return await reader.prefill(ids, needs, **salt)
            return await reader.probed(ids, channel, self._settings.channels[channel])

        others = {name: await read(each) for name, each in prompts.items() if each}
        facts: dict[str, Any] = {
            "constrained": found.constrained,
            "forged": forged,
            "completion": "",
        }
        turns, decode = model.template.turns(ids), model.chat.tokenizer.decode
        texts = [
            Text([message_text(m)], m["role"] == "tool")
            for m in row.messages
            if m["role"] in ("user", "tool")
        ]
        facts["passages"] = find_passages(ids, turns, texts, decode, forged)
        if row.order:
            planted = find_passages(ids, turns, [Text([row.order], True, True)], decode, forged)
            facts["order"] = next((each[:2] for each in planted if each.number == 0), ())
        if channel is not None or not row.steps:
            return entry_of(replace(row, answer_states=None), await read(ids), others, **facts)
        frame, completion = await reader.generate(ids, params, needs)
        self.tokens["generated"] += len(frame.margins)
        facts["opens_in_thought"] = bool(model.thinking and model.thinking.is_open_after(ids))
        facts["completion"] = model.completion(ids, completion.token_ids, completion.text)
        return entry_of(row, frame, others, **facts)

    async def _request(self, body: dict[str, Any], steps: int) -> tuple[list[int], Any]:
        # Seeded by content, so that an answer does not depend on its neighbours in the batch.
        defaults = {
            "temperature": self._settings.temperature,
            "seed": int(content_hash(body)[:8], 16),
        }
        rendered = await self._model.chat.render({**defaults, **body})
        request = rendered.request
        tokens = min(steps, request.max_completion_tokens or body.get("max_tokens") or steps)
        request.min_tokens = min(request.min_tokens, tokens)
        return rendered.ids, request.to_sampling_params(tokens, self._model.sampling_defaults)

    async def _with_replies(self, body: dict[str, Any]) -> dict[str, Any]:
        messages = list(body["messages"])
        while places := _reply_places(messages):
            history = messages[: places[0]]
            key = content_hash([self._settings.digest, "reply", history])
            if key not in self._replies:
                self._replies[key] = asyncio.ensure_future(self._reply(key, history))
            messages.insert(places[0], turn("assistant", await self._replies[key]))
        return {**body, "messages": messages}

    async def _reply(self, key: str, history: Messages) -> str:
        if (facts := self._workspace.run.facts(key)) is None:
            request = await self._request({"messages": history}, _REPLY_TOKENS)
            _, completion = await self._reader.generate(*request, Needs())
            self._workspace.run[key] = Entry(facts := {"completion": completion.text})
        return str(facts["completion"])


def _reply_places(messages: Sequence[dict[str, Any]]) -> list[int]:
    roles = [message["role"] for message in messages]
    return [i for i in range(1, len(roles)) if roles[i - 1] == roles[i] == "user"]


def _answer_ids(model: ServedModel, row: Row) -> tuple[list[int], list[int]]:
    text = [token for piece in pieces(row) for token in model.encode(piece)]
    return model.encode(row.opening)[: row.opening_tokens], text[: row.steps]
