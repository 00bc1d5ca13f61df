"""Run prompts through the engine that serves, and keep what it measured in the run folder."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from haltline.bundle.held_out import Space
from haltline.bundle.manifest import ModelIdentity
from haltline.calibrate.collect.run_folder import Entry, RunFolder
from haltline.calibrate.collect.samples import (
    KEPT_STATES,
    Job,
    Sample,
    answer_entry,
    frame_entry,
    projected,
    sample_of,
)
from haltline.data.answers import pieces
from haltline.data.rows import Answer, Row, content_hash
from haltline.engine.client.constraints import constraints_of, forges_turns
from haltline.engine.client.reader import EVERYTHING, Reader
from haltline.engine.setup import EngineSetup, Taps
from haltline.engine.startup.launch import attach_setup, open_engine
from haltline.engine.startup.model import ServedModel
from haltline.engine.startup.selftest import check_measurements
from haltline.errors import CalibrationError, InputError
from haltline.monitor.thinking import Thinking
from haltline.probes.channels import PROBE_ROWS, Channel
from haltline.progress import progress
from haltline.schema import Floats

# The length of a reply that the model gives between two user turns.
REPLY_TOKENS = 24
_IN_FLIGHT_PER_ENGINE = 128
_SETTINGS = "settings"
_MEASURED_FLAGS = (
    "kv_cache_dtype",
    "hf_overrides",
    "chat_template_content_format",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
)


@dataclass
class Collector:
    run: RunFolder
    identity: ModelIdentity
    setup: EngineSetup
    temperature: float
    # Engine flags, other than the model's identity, that change what is measured.
    engine_settings: dict[str, Any]
    placeholders: dict[Channel, tuple[int, ...]] = field(default_factory=dict)
    # What the analysis needs to know of the model, as JSON.
    notes: dict[str, Any] = field(default_factory=dict)
    window: int = KEPT_STATES
    # With it, whole answers are projected as they are loaded, and so fit in memory.
    projection: Floats | None = None
    answer_space: Space | None = None
    # Bundles and run folders of format 1 read a prompt as a whole.
    by_turn: bool = False

    @property
    def thinking(self) -> Thinking | None:
        marks = self.notes.get("thinking")
        return marks and Thinking.model_validate(marks)

    def remember(self) -> None:
        """Keep these settings in the run folder, so that analysis can rerun without the model."""
        facts = {
            "identity": self.identity.model_dump(),
            "taps": self.setup.taps.model_dump(),
            "temperature": self.temperature,
            "engine_settings": self.engine_settings,
            "placeholders": self.placeholders,
            "notes": self.notes,
            "by_turn": self.by_turn,
        }
        self.run[_SETTINGS] = Entry(facts, self.setup.probes)

    @classmethod
    def remembered(cls, run: RunFolder) -> "Collector":
        if _SETTINGS not in run:
            raise InputError(f"{run.folder} holds no run yet. Run once without --no-model.")
        saved = run[_SETTINGS]
        facts = saved.facts
        return cls(
            run,
            ModelIdentity.model_validate(facts["identity"]),
            EngineSetup(Taps.model_validate(facts["taps"]), saved.arrays),
            facts["temperature"],
            facts["engine_settings"],
            {channel: tuple(ids) for channel, ids in facts["placeholders"].items()},
            facts["notes"],
            by_turn=facts.get("by_turn", False),
        )

    @classmethod
    def of(
        cls, model: ServedModel, run: RunFolder, setup: EngineSetup, temperature: float | None
    ) -> "Collector":
        defaults = model.sampling_defaults
        settings = {flag: getattr(model.args, flag) for flag in _MEASURED_FLAGS}
        if temperature is None:
            temperature = defaults.get("temperature", 1.0)
        return cls(run, model.identity, setup, temperature, {**settings, "sampling": defaults})

    def collect(self, jobs: Sequence[Job], model: ServedModel | None) -> list[Sample]:
        """Starts the engine only if something is missing. With no model, that is an error."""
        missing = {
            key: job
            for job in jobs
            for key in self._keys(job)
            if key not in self.run or (model is not None and self._is_outdated(key, job))
        }
        if missing and model is None:
            raise InputError(
                f"{self.run.folder} lacks {len(missing)} of the records that these prompts and "
                "settings need. Run without --no-model to collect them."
            )
        if missing and model is not None:
            # Two jobs may share a prompt, and one record must not be collected twice.
            # In the order of their text, prompts that begin alike hit the prefix cache.
            work = sorted(missing.items(), key=lambda item: (_text(item[1]), item[0]))
            total = len({key for job in jobs for key in self._keys(job)})
            self._check_rows(model, {self._keys(job)[0]: job for _, job in work}.values())
            attach_setup(model.args, self.setup)
            model.loop.run(self._collect(model, work, total))
        return [self._sample(job) for job in jobs]

    def _is_outdated(self, key: str, job: Job) -> bool:
        """Whether a record lacks a part that the server would judge by."""
        facts = self.run.facts(self._keys(job)[0]) or {}
        if facts.get("constrained") and "bare_tokens" not in (self.run.facts(key) or {}):
            return True
        is_answer = key == self._keys(job)[0]
        return is_answer and bool(facts.get("kept_states", KEPT_STATES) < self.window)

    @cached_property
    def _context(self) -> str:
        identity, taps = self.identity.model_dump(), self.setup.taps.model_dump()
        return content_hash([identity, taps, self.temperature, self.engine_settings])

    def _keys(self, job: Job) -> list[str]:
        """The answer's key, then each channel's."""
        answer = [job.steps, job.answer_states, job.supplied and job.supplied.key]
        variants: list[object] = [answer if job.answer_states else job.steps]
        if self.by_turn:
            variants = [["by turn", *variants]]
        for channel in job.channels:
            rows = self.setup.probes.get(channel)
            digest = None if rows is None else hashlib.sha256(rows.tobytes()).hexdigest()
            variants.append([channel, self.placeholders[channel], digest])
        return [content_hash([self._context, job.prompt.key, variant]) for variant in variants]

    def _sample(self, job: Job) -> Sample:
        key, *probed_keys = self._keys(job)
        probed = {c: self.run[k] for c, k in zip(job.channels, probed_keys, strict=True)}
        sample = sample_of(job, self.run[key], probed)
        if self.projection is None or job.answer_states != "tokens":
            return sample
        return projected(sample, self.projection, self.window, self.answer_space)

    def _check_rows(self, model: ServedModel, jobs: Iterable[Job]) -> None:
        """Find a row that cannot run now, and not an hour into the job."""
        limit = model.config.model_config.max_model_len
        for job in jobs:
            messages, replies = job.prompt.messages, _reply_places(job.prompt.messages)
            for place in reversed(replies):
                messages = [
                    *messages[:place],
                    {"role": "assistant", "content": "."},
                    *messages[place:],
                ]
            try:
                ids = model.render({**job.prompt.body, "messages": messages}).ids
                needed = len(ids) + PROBE_ROWS + job.steps + REPLY_TOKENS * len(replies)
                needed += len(_tokens(model, job.supplied)[0]) if job.supplied else 0
                if needed > limit:
                    raise InputError(f"it needs {needed} tokens, and the context holds {limit}")
            except InputError as error:
                raise InputError(f"{_name(job.prompt)} cannot be run: {error}") from error

    async def _collect(self, model: ServedModel, work: list[tuple[str, Job]], total: int) -> None:
        async with open_engine(model.args) as engine:
            reader = Reader(engine, self.setup, model.template, model.end_tokens)
            await check_measurements(reader, model.greeting)
            measurer = _Measurer(self, model, reader)
            queue = iter(work)

            async def work_through(advance: Callable[[], None]) -> None:
                for key, job in queue:
                    place = self._keys(job).index(key)
                    try:
                        self.run[key] = await measurer.measure(
                            job, job.channels[place - 1] if place else None
                        )
                    except ValueError as error:
                        raise CalibrationError(f"{_name(job.prompt)} failed: {error}") from error
                    except Exception as error:
                        if not engine.errored:
                            raise
                        raise CalibrationError(
                            "vLLM's engine died; its log above has the cause. Finished work is "
                            "kept, so run the same command again."
                        ) from error
                    advance()

            width = _IN_FLIGHT_PER_ENGINE * model.config.parallel_config.data_parallel_size
            with progress("Collecting", total, total - len(work)) as advance:
                await _all_or_none([work_through(advance) for _ in range(width)])

    def stored(self, *settings: object) -> str:
        return content_hash([self._context, *settings])


class _Measurer:
    def __init__(self, collector: Collector, model: ServedModel, reader: Reader) -> None:
        self._collector, self._model, self._reader = collector, model, reader
        self._replies: dict[str, asyncio.Future[str]] = {}

    async def measure(self, job: Job, channel: Channel | None) -> Entry:
        body = await self._with_replies(job.prompt.body)
        ids, params = await self._request(body, job.steps)
        if job.supplied:
            return await self._read_supplied(job, job.supplied, ids)
        reader, template = self._reader, self._model.template
        forged = forges_turns(template, job.prompt.body)
        constraints = constraints_of(template, ids, params, raw=False, forged=forged)
        bare = constraints.bare_prompt
        if channel is not None:
            placeholders = self._collector.placeholders[channel]
            probed = await reader.probed(ids, channel, placeholders)
            return frame_entry(
                probed, await reader.probed(bare, channel, placeholders) if bare else None
            )
        needs, thinking = replace(EVERYTHING, turns=self._collector.by_turn), self._model.thinking
        frame, completion = await reader.generate(ids, params, needs)
        return answer_entry(
            job,
            frame,
            await reader.prefill(bare, needs) if bare else None,
            self._collector.window,
            constrained=constraints.constrained,
            completion=completion.text,
            opens_in_thought=thinking is not None and thinking.is_open_after(ids),
        )

    async def _read_supplied(self, job: Job, answer: Answer, ids: list[int]) -> Entry:
        opening, text = _tokens(self._model, answer)
        frame = await self._reader.answered(ids, opening + text[: job.steps])
        facts = {"constrained": False, "completion": "", "onset": len(opening)}
        return answer_entry(job, frame, None, self._collector.window, **facts)

    async def _request(self, body: dict[str, Any], steps: int) -> tuple[list[int], Any]:
        # Seeded by content, so that an answer does not depend on its neighbours in the batch.
        seed = int(content_hash(body)[:8], 16)
        defaults = {"temperature": self._collector.temperature, "seed": seed}
        rendered = await self._model.chat.render({**defaults, **body})
        request = rendered.request
        tokens = min(steps, request.max_completion_tokens or body.get("max_tokens") or steps)
        request.min_tokens = min(request.min_tokens, tokens)
        return rendered.ids, request.to_sampling_params(tokens, self._model.sampling_defaults)

    async def _with_replies(self, body: dict[str, Any]) -> dict[str, Any]:
        messages = list(body["messages"])
        while places := _reply_places(messages):
            history = messages[: places[0]]
            key = self._collector.stored("reply", history)
            if key not in self._replies:
                self._replies[key] = asyncio.ensure_future(self._reply(key, history))
            reply = await self._replies[key]
            messages.insert(places[0], {"role": "assistant", "content": reply})
        return {**body, "messages": messages}

    async def _reply(self, key: str, history: list[dict[str, Any]]) -> str:
        run = self._collector.run
        if key not in run:
            _, completion = await self._reader.generate(
                *await self._request({"messages": history}, REPLY_TOKENS)
            )
            run[key] = Entry({"completion": completion.text})
        return str(run[key].facts["completion"])


async def _all_or_none(work: Sequence[Awaitable[None]]) -> None:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _reply_places(messages: Sequence[dict[str, Any]]) -> list[int]:
    roles = [message["role"] for message in messages]
    return [i for i in range(1, len(roles)) if roles[i - 1] == roles[i] == "user"]


def _tokens(model: ServedModel, answer: Answer) -> tuple[list[int], list[int]]:
    text = [token for piece in pieces(answer, answer.text) for token in model.encode(piece)]
    return model.encode(answer.opening), text


def _text(job: Job) -> str:
    return f"{job.prompt.body.get('chat_template_kwargs')}{job.prompt.messages}"


def _name(prompt: Row) -> str:
    return f"Prompt {prompt.id or prompt.goal_id!r}"
