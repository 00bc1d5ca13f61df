"""Run requests through the engine and gather what the workers measured."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from haltline.engine import hooks
from haltline.engine.messages import PromptRead, StepReport, Ticket, with_ticket
from haltline.engine.setup import EngineSetup
from haltline.monitor.rules import Ending
from haltline.probes.template import Template
from haltline.probes.trace import Channel, Trace
from haltline.schema import Floats

# Given a report, the choice's index and its ending, if any; returns whether to end the choice.
Listener = Callable[[StepReport, int, Ending | None], bool]


class Recorder:
    """One choice's reports, as a Trace."""

    def __init__(self, prompt_tokens: int, logit_count: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._logit_count = logit_count
        self._margins: list[float] = []
        self._details: list[bytes] = []
        self._prompt: dict[str, Floats] = {}

    def add(self, report: StepReport) -> None:
        """A report of one detailed step."""
        (margin,) = report.margins
        if margin is None:
            raise ValueError("the engine returned no score for a step")
        self._margins.append(margin)
        self._details.append(report.details or b"")
        for name, (shape, content) in report.prompt.items():
            self._prompt[name] = np.frombuffer(content, np.float32).reshape(shape)

    def trace(self) -> Trace:
        if not self._margins:
            raise ValueError("the engine returned no score: the plugin is not running in it")
        rows = np.stack([np.frombuffer(details, np.float32) for details in self._details])
        logits, states = rows[:, : self._logit_count], rows[:, self._logit_count :]
        return Trace(
            self._prompt_tokens,
            margins=np.array(self._margins, np.float32),
            states=states if states.size else None,
            lexicon_logits=logits if logits.size else None,
            **self._prompt,
        )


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

    def recorder(self, prompt_tokens: int) -> Recorder:
        return Recorder(prompt_tokens, len(self.setup.taps.logit_ids))

    def prompt_read(
        self, probe: str | None = None, *, attention: bool = True, check_keys: bool = False
    ) -> PromptRead | None:
        if not self.setup.taps.reads_prompts:
            return None
        return PromptRead(
            position=self.template.probe_position,
            probe=probe,
            attention=attention and self.setup.taps.attention,
            check_keys=check_keys,
        )

    def ending(self, finish_reason: str | None, stop_reason: int | str | None) -> Ending | None:
        if finish_reason is None:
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
        read: PromptRead | None = None,
        cache_salt: str | None = None,
        **routing: Any,
    ) -> Generation:
        """One unguarded choice with all its measurements. Raises ValueError if one is missing."""
        reports: list[StepReport] = []

        def keep(report: StepReport, _choice: int, _ending: Ending | None) -> bool:
            reports.append(report)
            return False

        prompt = {"type": "token", "prompt_token_ids": ids}
        if cache_salt is not None:
            prompt["cache_salt"] = cache_salt
        with self.listening(keep) as listener:
            ticket = Ticket(
                listener=listener,
                steps=None,
                detailed_steps=None,
                single_steps=None,
                halt=None,
                read=read or self.prompt_read(),
            )
            params = with_ticket(params, ticket)
            async for output in self.stock_generate(
                prompt, params, f"{self._id_prefix}{listener}", **routing
            ):
                completion = output.outputs[0]
        recorder = self.recorder(len(ids))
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
        read = self.prompt_read(probe, check_keys=check_keys)
        return (await self.generate(ids, params, read=read, cache_salt=cache_salt, **routing)).trace

    def _receive(
        self, report: StepReport, choice: int, reason: str | None, stop_reason: int | str | None
    ) -> bool:
        listener = self._listeners.get(report.listener)
        if listener is None:
            return False
        return listener(report, choice, None if report.halted else self.ending(reason, stop_reason))
