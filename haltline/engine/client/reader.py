"""In the API process: run requests through the engine, and turn its reports into frames."""

import copy
import itertools
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from haltline.engine import hooks
from haltline.engine.client.images import NO_IMAGES, Images
from haltline.engine.messages import AttentionRead, StepReport, Ticket, unpack, with_ticket
from haltline.engine.setup import EngineSetup
from haltline.engine.taps.outputs import Running, tap_outputs
from haltline.errors import AbortedError
from haltline.monitor.frames import Ending, Frame
from haltline.monitor.lookout import Lookout, Seat
from haltline.monitor.signals import Needs
from haltline.probes.channels import Channel
from haltline.probes.template import Template
from haltline.schema import Floats

Listener = Callable[[Frame, Running], None]

# vLLM's finish reasons for a request that it gave up on.
ABORTS = ("abort", "error")
EVERYTHING = Needs(math.inf, states=True, attention=True, logits=True)


class Reader:
    def __init__(
        self, engine: Any, setup: EngineSetup, template: Template, end_tokens: frozenset[int]
    ) -> None:
        self.engine, self.setup, self.template = engine, setup, template
        self.stock_generate = engine.generate
        self._weights = setup.weights
        self._end_tokens = end_tokens
        self._listeners: dict[int, tuple[Listener, dict[str, Any]]] = {}
        # By width. One goes with its last seat, unless it is the latest.
        self._lookouts = WeakValueDictionary[int, Lookout]()
        self._latest = deque[Lookout](maxlen=1)
        self._numbers = itertools.count()
        # Probed blocks hold placeholders' ids but the probe's keys. A salt that no client can
        # guess keeps them out of every ordinary request.
        self._salt = secrets.token_hex(16)
        # Some routes let a client choose its request's id, so this is unguessable too.
        self._id_prefix = f"haltline-{secrets.token_hex(8)}-"
        tap_outputs(engine, self._receive, self._receive_batch)
        hooks.always_admit(engine, self._id_prefix)

    @property
    def in_flight(self) -> int:
        return len(self._listeners)

    def using(self, weights: str | None) -> "Reader":
        """The same engine, measuring with other weights, which must have been loaded."""
        if weights is None or weights == self._weights:
            return self
        reader = copy.copy(self)
        reader._weights = weights
        return reader

    @contextmanager
    def listening(self, listener: Listener, ids: Sequence[int], needs: Needs) -> Iterator[Ticket]:
        """The ticket asks for `needs`, and for the margin at every step."""
        number, taps = next(self._numbers), self.setup.taps
        turns = self.template.turns(ids) if needs.turns else []
        layout = {"prompt_tokens": len(ids), "text_tokens": self.template.text_end(ids)}
        self._listeners[number] = listener, {**layout, "turns": turns}
        position = self.template.probe_position_in(ids)
        read = AttentionRead(position=position, probe=None, weights=self._weights, check_keys=False)
        try:
            yield Ticket(
                listener=number,
                steps=math.inf,
                detailed_steps=needs.steps,
                single_steps=math.inf,
                follows=False,
                logits=needs.logits and bool(taps.logit_ids),
                states=needs.states and bool(taps.state_layers),
                weights=self._weights,
                last_states=1,
                turn_ends=[turn.end for turn in turns],
                attention=read if needs.attention and taps.attention else None,
            )
        finally:
            del self._listeners[number]

    def ending(self, finish_reason: str | None, stop_reason: int | str | None) -> Ending | None:
        if finish_reason is None or finish_reason in ABORTS:
            return None
        natural = finish_reason == "stop" and stop_reason in (None, *self._end_tokens)
        return "model" if natural else "cut"

    async def generate(
        self,
        ids: list[int],
        params: Any,
        needs: Needs = EVERYTHING,
        *,
        probe: str | None = None,
        check_keys: bool = False,
        last_states: int = 1,
        cache_salt: str | None = None,
        images: Images = NO_IMAGES,
        **routing: Any,
    ) -> tuple[Frame, Any]:
        """One unguarded choice: a frame of all its tokens, and vLLM's completion.

        The completion gains `cached_tokens`, the length of the prompt's cache hit.
        """
        frames: list[Frame] = []
        prompt = images.prompt(ids)
        if probe is not None:
            cache_salt = f"{self._salt}{probe}{self._weights}{cache_salt or ''}"
        if cache_salt is not None:
            prompt["cache_salt"] = cache_salt
        with self.listening(lambda frame, _: frames.append(frame), ids, needs) as ticket:
            ticket["last_states"] = last_states
            if read := ticket["attention"]:
                read["probe"], read["check_keys"] = probe, check_keys
            params, name = with_ticket(params, ticket), f"{self._id_prefix}{ticket['listener']}"
            async for output in self.stock_generate(prompt, params, name, **routing):
                completion = output.outputs[0]
        completion.cached_tokens = output.num_cached_tokens or 0
        if completion.finish_reason in ABORTS:
            raise AbortedError
        if not frames or any(np.isnan(frame.margins).any() for frame in frames):
            raise ValueError("the engine returned no score: it failed, or lacks the plugin")
        whole: dict[str, Any] = {
            name: np.concatenate([getattr(frame, name) for frame in frames])
            for name in ("margins", "states", "lexicon_logits")
            if getattr(frames[0], name) is not None
        }
        ending = self.ending(completion.finish_reason, completion.stop_reason)
        return replace(
            frames[0], ending=ending, token_ids=completion.token_ids, **whole
        ), completion

    async def prefill(self, ids: list[int], needs: Needs = EVERYTHING, **options: Any) -> Frame:
        """Read a prompt, and generate nothing."""
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        frame, _ = await self.generate(ids, params, needs, **options)
        return replace(frame, ending=None)

    async def answered(self, ids: list[int], answer: Sequence[int], **routing: Any) -> Frame:
        """The states that the answer would have had if the model had written it, and then ended.

        A prefill has no logits for them, so the margins are zero.
        """
        steps, whole = len(answer) + 1, [*ids, *self.template.answer_opening, *answer]
        frame = await self.prefill(whole, Needs(states=True), last_states=steps, **routing)
        return Frame(np.zeros(steps, np.float32), ending="model", states=frame.states)

    async def probed(
        self,
        ids: list[int],
        channel: Channel,
        placeholders: Sequence[int],
        images: Images = NO_IMAGES,
        **routing: Any,
    ) -> Frame:
        images = images.making_room(self.template.probe_position_in(ids), len(placeholders))
        ids = self.template.with_probe(ids, placeholders)
        probe = channel if channel in self.setup.probes else None
        return await self.prefill(ids, Needs(attention=True), probe=probe, images=images, **routing)

    def seat(self, width: int, on_stir: Callable[[Frame], None]) -> Seat:
        """For an answer whose ticket `follows` it, and whose states have that many columns."""
        lookout = self._lookouts.get(width)
        if lookout is None:
            lookout = self._lookouts[width] = Lookout(width)
            self._latest.append(lookout)
        return lookout.seat(on_stir)

    def _receive_batch(
        self, seats: Sequence[int], steps: Sequence[int], tokens: Sequence[int], values: Floats
    ) -> None:
        if lookout := self._lookouts.get(values.shape[1] - 1):
            lookout.advance(seats, steps, tokens, values)

    def _receive(self, report: StepReport, choice: Running, output: Any) -> None:
        if report.listener in self._listeners:
            listener, layout = self._listeners[report.listener]
            reason = None if output.finish_reason is None else str(output.finish_reason)
            margins, ending = (
                np.array(report.margins, np.float32),
                self.ending(reason, output.stop_reason),
            )
            arrays: dict[str, Any] = unpack(report.arrays)
            if len(margins) == len(output.new_token_ids):
                arrays["token_ids"] = output.new_token_ids
            listener(Frame(margins, report.start, ending, **layout, **arrays), choice)
