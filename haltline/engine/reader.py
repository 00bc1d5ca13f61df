"""Run requests through the engine and gather what the workers measured."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from haltline.engine import hooks
from haltline.engine.messages import AttentionRead, StepReport, Ticket, unpack, with_ticket
from haltline.engine.setup import EngineSetup
from haltline.errors import AbortedError
from haltline.monitor.rules import Ending
from haltline.probes.template import Template
from haltline.probes.trace import Channel, Trace
from haltline.schema import Floats

# Given a report, the choice's index, its ending if any, and a way to stop it.
Listener = Callable[[StepReport, int, Ending | None, hooks.Stop], None]

# vLLM's finish reasons for a request that it gave up on.
ABORTS = ("abort", "error")


class Recorder:
    """One choice's reports, as a Trace."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._margins: list[float] = []
        self._arrays: dict[str, list[Floats]] = {}

    def add(self, report: StepReport) -> None:
        """A report of one detailed step."""
        (margin,) = report.margins
        if margin is None:
            raise ValueError("the engine returned no score for a step")
        self._margins.append(margin)
        for name, array in unpack(report.arrays).items():
            self._arrays.setdefault(name, []).append(array)

    def trace(self) -> Trace:
        if not self._margins:
            raise ValueError("the engine returned no score: the plugin is not running in it")
        arrays = {name: np.concatenate(parts) for name, parts in self._arrays.items()}
        return Trace(self._prompt_tokens, np.array(self._margins, np.float32), **arrays)


@dataclass(frozen=True)
class Generation:
    trace: Trace
    ending: Ending | None
    completion: Any


class Reader:
    def __init__(
        self, engine: Any, setup: EngineSetup, template: Template, end_tokens: frozenset[int]
    ) -> None:
        self.engine = engine
        self.setup = setup
        self.template = template
        self.stock_generate = engine.generate
        self._end_tokens = end_tokens
        self._listeners: dict[int, Listener] = {}
        self._numbers = itertools.count()
        # Probed blocks hold placeholders' ids but the probe's keys. A salt that no client can
        # guess keeps them out of every ordinary request.
        self._salt = secrets.token_hex(16)
        # Some routes let a client choose its request's id, so this is unguessable too.
        self._id_prefix = f"haltline-{secrets.token_hex(8)}-"
        hooks.tap_outputs(engine, self._receive)
        hooks.always_admit(engine, self._id_prefix)

    @property
    def in_flight(self) -> int:
        return len(self._listeners)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[int]:
        number = next(self._numbers)
        self._listeners[number] = listener
        try:
            yield number
        finally:
            del self._listeners[number]

    def attention_read(
        self, ids: Sequence[int], probe: str | None = None, check_keys: bool = False
    ) -> AttentionRead | None:
        if not self.setup.taps.attention:
            return None
        position = self.template.probe_position_in(ids)
        return AttentionRead(position=position, probe=probe, check_keys=check_keys)

    def ending(self, finish_reason: str | None, stop_reason: int | str | None) -> Ending | None:
        if finish_reason is None or finish_reason in ABORTS:
            return None
        natural = finish_reason == "stop" and (
            stop_reason is None or stop_reason in self._end_tokens
        )
        return "model" if natural else "cut"

    async def generate(
        self,
        ids: list[int],
        params: Any,
        *,
        read: AttentionRead | None = None,
        cache_salt: str | None = None,
        **routing: Any,
    ) -> Generation:
        """One unguarded choice with all its measurements. Raises ValueError if one is missing."""
        reports: list[StepReport] = []

        def keep(report: StepReport, *_: object) -> None:
            reports.append(report)

        read = read or self.attention_read(ids)
        is_probed = read is not None and read["probe"] is not None
        prompt = {"type": "token", "prompt_token_ids": ids}
        if cache_salt is not None:
            prompt["cache_salt"] = cache_salt
        with self.listening(keep) as listener:
            ticket = Ticket(
                listener=listener,
                steps=None,
                detailed_steps=None,
                single_steps=None,
                logits=bool(self.setup.taps.logit_ids),
                states=bool(self.setup.taps.state_layers) and not is_probed,
                attention=read,
            )
            params = with_ticket(params, ticket)
            async for output in self.stock_generate(
                prompt, params, f"{self._id_prefix}{listener}", **routing
            ):
                completion = output.outputs[0]
        if completion.finish_reason in ABORTS:
            raise AbortedError
        recorder = Recorder(len(ids))
        for report in reports:
            recorder.add(report)
        ending = self.ending(completion.finish_reason, completion.stop_reason)
        return Generation(recorder.trace(), ending, completion)

    async def prefill(
        self,
        ids: list[int],
        channel: Channel | None = None,
        placeholders: Sequence[int] = (),
        *,
        cache_salt: str | None = None,
        check_keys: bool = False,
        **routing: Any,
    ) -> Trace:
        """Read a prompt and generate nothing; with placeholders, the channel's rows go in first."""
        from vllm import SamplingParams

        probe = channel if channel in self.setup.probes else None
        if placeholders:
            ids = self.template.with_probe(ids, placeholders)
        if probe is not None:
            cache_salt = f"{self._salt}{probe}{cache_salt or ''}"
        params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        read = self.attention_read(ids, probe, check_keys)
        return (await self.generate(ids, params, read=read, cache_salt=cache_salt, **routing)).trace

    def _receive(
        self,
        report: StepReport,
        choice: int,
        reason: str | None,
        stop_reason: int | str | None,
        stop: hooks.Stop,
    ) -> None:
        if listener := self._listeners.get(report.listener):
            listener(report, choice, self.ending(reason, stop_reason), stop)
