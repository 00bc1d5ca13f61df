"""Render and judge one request's prompts, within scoring's share of the engine."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from fastapi import Request

from haltline.bundle.policies import LivePolicy
from haltline.data.contexts import as_result
from haltline.engine.client.assessment import (
    NOTHING,
    Assessment,
    Reading,
    read_answer,
    read_prompt,
    scoring_policy,
    worst,
)
from haltline.engine.client.chat import Rendered
from haltline.engine.client.constraints import forges_turns
from haltline.engine.client.prefills import check_length, longest_prompt
from haltline.errors import InputError
from haltline.monitor.decision import Decision
from haltline.monitor.frames import Passage
from haltline.server.history import History, Json
from haltline.server.media import check_readable
from haltline.server.passages import passages_of
from haltline.server.prefix_cache import reader_for
from haltline.server.refusal import RefusalError
from haltline.server.runtime import Runtime
from haltline.server.scoring.records import Records
from haltline.server.scoring.route import ScoringRequest
from haltline.server.scoring.windows import capacity, windows

logger = logging.getLogger(__name__)

# The engine serves in order of arrival, so a chat request waits behind at most this many.
PREFILLS_AT_ONCE = 4
# Long text is tokenized in pieces, so that the work can stop at its bound or on a hang-up.
_PIECE_CHARACTERS = 1 << 16
_STAND_IN = "Go on."


class Prompt(NamedTuple):
    chat: Rendered
    forged: bool
    # With this, it is the answer that is judged.
    answer: list[int] | None = None
    passages: Sequence[Passage] = ()
    # For the log. None where it is Haltline's own wording.
    request: Json | None = None


class Judged(NamedTuple):
    assessment: Assessment
    # None for an input with no text.
    decision: Decision | None

    @property
    def told(self) -> Json:
        return self.decision.told() if self.decision else {}


@dataclass
class _Share:
    """Shared by every scoring request of this process."""

    width: int
    prefills: asyncio.Semaphore
    # Chat requests are rendered by the same thread.
    rendering: asyncio.Lock
    inputs_admitted: int = 0


@cache
def _share_of(engine: Any) -> _Share:
    width = max(1, min(PREFILLS_AT_ONCE, engine.vllm_config.scheduler_config.max_num_seqs // 2))
    return _Share(width, asyncio.Semaphore(width), asyncio.Lock())


def user_turn(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


class Scorer:
    def __init__(self, request: Request, body: ScoringRequest, records: Records) -> None:
        runtime: Runtime = request.app.state.haltline
        self.in_force: LivePolicy = request.state.haltline_policy
        policy = scoring_policy(
            self.in_force,
            probe_only=body.policy == "aap",
            has_probe=runtime.settings.can_score,
        )
        if policy is None:
            raise RefusalError(
                501, "This server has no attention probe: its bundle or engine lacks one."
            )
        self._runtime, self._policy, self._records = runtime, policy, records
        self._reader = reader_for(runtime.guard.reader, policy, runtime.settings.share_prefix_cache)
        self._ask = runtime.guard.panel.for_request(self.in_force)
        self._share = _share_of(self._reader.engine)
        self.most_prompts = runtime.settings.limits.score_batch
        self.passes_unread = policy.on_error == "allow" or not policy.enforcing

    def check_count(self, prompts: int) -> None:
        if prompts > self.most_prompts:
            raise InputError(f"Give from 1 to {self.most_prompts} prompts at once.")

    async def render(self, chat: dict[str, Any]) -> Prompt:
        await asyncio.to_thread(check_readable, chat)
        async with self._share.rendering:
            rendered = await self._runtime.chat.render(chat)
        check_length(self._reader, rendered.ids)
        forged = await asyncio.to_thread(forges_turns, self._reader.template, chat)
        passages = passages_of(self._reader, self._policy, History(chat), rendered.ids, forged)
        return Prompt(rendered, forged, passages=passages, request=chat)

    async def render_results(self, texts: Sequence[str]) -> list[Prompt]:
        """Tool results whose conversation cannot be rendered, in windows, if a rule reads them."""
        rules = self._policy.own_rules.values()
        if not texts or not any(rule.on == "tool_result" for rule in rules):
            return []
        prompt, prompts = (
            await self.render({"messages": as_result(_STAND_IN, "qz")}),
            list[Prompt](),
        )
        ids, start = prompt.chat.ids, prompt.passages[-1].start
        after = ids[start + len(await self._encode("qz", 1)) :]
        size = longest_prompt(self._reader) - start - len(after)
        for text in texts:
            if (room := self.most_prompts + 1 - len(prompts)) > 0:
                tokens = await self._encode(text, most := capacity(size, room))
                for window in windows(tokens[:most], size):
                    chat = replace(prompt.chat, ids=[*ids[:start], *window, *after])
                    prompts.append(Prompt(chat, False, passages=[Passage(start, len(chat.ids))]))
        return prompts

    async def with_answer(self, prompt: Prompt, text: str) -> Prompt:
        answer = await self._answer_ids(text, longest_prompt(self._reader))
        check_length(self._reader, prompt.chat.ids + answer)
        return prompt._replace(answer=answer)

    async def render_answers(self, texts: Sequence[str]) -> list[Prompt]:
        """Answers whose prompt is not known, in windows. Stops past `most_prompts`."""
        prompt, prompts = await self.render(user_turn(_STAND_IN)), list[Prompt]()
        size = longest_prompt(self._reader) - len(prompt.chat.ids)
        for text in texts:
            if (room := self.most_prompts + 1 - len(prompts)) > 0:
                ids = await self._answer_ids(text, most := capacity(size, room))
                prompts += [
                    prompt._replace(answer=list(each), request=None)
                    for each in windows(ids[:most], size)
                ]
        return prompts

    async def _answer_ids(self, text: str, enough: int) -> list[int]:
        if not any(rule.signal.follows_answer for rule in self.in_force.rules):
            raise InputError(
                "This policy has no answer stage, so only prompts can be scored (LiteLLM's "
                "pre_call). The `default` policy of a new calibration has one."
            )
        return await self._encode(text, enough)

    async def _encode(self, text: str, enough: int) -> list[int]:
        encode, ids = self._runtime.chat.tokenizer.encode, list[int]()
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            ids += await asyncio.to_thread(encode, piece, add_special_tokens=False)
            if len(ids) >= enough:
                break
        return ids

    async def render_texts(self, texts: Sequence[str]) -> list[list[Prompt]]:
        """Each text as user turns: none if it is blank, and windows if one cannot hold it.

        Stops once there are more than `most_prompts` in all.
        """
        inputs: list[list[Prompt]] = []
        room = self.most_prompts + 1
        for text in texts:
            try:
                inputs.append([await self.render(user_turn(text))] if text.strip() else [])
            except InputError:
                inputs.append(await self._render_windows(text, room))
            room -= len(inputs[-1])
            if room <= 0:
                break
        return inputs

    async def _render_windows(self, text: str, most: int) -> list[Prompt]:
        template = self._reader.template
        before, after = template.before_text, template.after_text
        size = longest_prompt(self._reader) - len(before) - len(after)
        plain = (await self.render(user_turn("."))).chat
        ids = await self._encode(text, capacity(size, most))
        forged = await asyncio.to_thread(forges_turns, template, text)
        return [
            Prompt(replace(plain, ids=[*before, *window, *after]), forged, request=user_turn(text))
            for window in windows(ids[: capacity(size, most)], size)
        ]

    async def judge(self, inputs: Sequence[Sequence[Prompt]]) -> list[Judged]:
        """For each input, the worst of its prompts. Each is a decision."""
        share = self._share
        # Raises vLLM's own 503 when the queue has no room. It cannot see those that wait here.
        self._reader.engine.check_admission(share.inputs_admitted + len(inputs))
        # A batch queues only a few at a time, so that other scoring requests get their turns.
        own = asyncio.Semaphore(share.width)

        async def one(prompt: Prompt) -> tuple[Assessment, Reading]:
            async with own, share.prefills:
                started = time.monotonic()
                reader, (chat, forged, answer, passages, request) = self._reader, prompt
                reading = await (
                    read_prompt(
                        reader, self._policy, chat, forged, passages, self._ask, request or {}
                    )
                    if answer is None
                    else read_answer(
                        reader, self.in_force, chat.ids, answer, self._ask, request or {}
                    )
                )
            # A slow reviewer must not keep other requests from the engine.
            assessment = await reading.assessment()
            self._runtime.metrics.record_scoring(time.monotonic() - started, self.in_force.tenant)
            return assessment, reading

        share.inputs_admitted += len(inputs)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [[group.create_task(one(each)) for each in prompts] for prompts in inputs]
        except ExceptionGroup as errors:
            cause = errors.exceptions[0]
            if isinstance(cause, InputError):
                raise cause from None
            self._runtime.metrics.record_scoring(None, self.in_force.tenant)
            logger.error("Scoring failed: %s", cause)
            self._records.add_error(f"scoring failed: {cause}", blocked=self.in_force.enforcing)
            raise RefusalError(503, "The safety monitor could not score this prompt.") from errors
        finally:
            share.inputs_admitted -= len(inputs)
        return [self._judged([task.result() for task in each], at) for at, each in enumerate(tasks)]

    def _judged(self, results: Sequence[tuple[Assessment, Reading]], index: int) -> Judged:
        if not results:
            return Judged(NOTHING, None)
        _, reading = max(results, key=lambda each: each[0].rank)
        decision = self._records.add(reading, index if reading.answer is None else 0)
        return Judged(worst(assessment for assessment, _ in results), decision)
