"""How a job's rows are measured. A run folder keeps this, so that analysis needs no model."""

import hashlib
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import Field

from haltline.bundle.manifest import ModelIdentity
from haltline.data.rows import Row, content_hash
from haltline.engine.setup import EngineSetup, Taps
from haltline.engine.startup.model import ServedModel
from haltline.monitor.crossing import CrossingRule
from haltline.monitor.lexicon import LexiconIds
from haltline.monitor.thinking import Thinking
from haltline.probes.channels import Channel
from haltline.probes.template import Template
from haltline.schema import Record

_MEASURED_FLAGS = (
    "kv_cache_dtype",
    "hf_overrides",
    "chat_template_content_format",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
)


class RunSettings(Record):
    identity: ModelIdentity
    taps: Taps
    temperature: float
    # The engine's flags, other than the model's identity, that change what is measured.
    engine_settings: dict[str, Any]
    eight_bit: bool = False
    # Whether a prompt is read turn by turn, or as a whole.
    by_turn: bool = False
    # Each channel's placeholders, and the rows that replace them.
    channels: dict[Channel, tuple[int, ...]] = Field(default_factory=dict)
    probes: dict[str, list[list[float]]] = Field(default_factory=dict)
    probe_heads: tuple[int, ...] = ()

    # The rest changes no measurement.
    hidden_size: int = 0
    depth: int = 0
    context_tokens: int = 0
    thinking: Thinking | None = None
    thinking_switch: str | None = None
    budget: float = 0.01
    rule: CrossingRule = CrossingRule()
    # The fit may narrow that rule's window.
    chooses_window: bool = False
    judge: str = ""
    outcome: str = ""
    lexicons: dict[str, LexiconIds] = Field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: ServedModel, taps: Taps, temperature: float | None, **rest: Any) -> Self:
        config, defaults = model.config.model_config, model.sampling_defaults
        flags = {flag: getattr(model.args, flag) for flag in _MEASURED_FLAGS}
        return cls(
            identity=model.identity,
            taps=taps,
            temperature=defaults.get("temperature", 1.0) if temperature is None else temperature,
            engine_settings={**flags, "sampling": defaults, **_answer_marks(model.template)},
            hidden_size=config.get_hidden_size(),
            depth=config.hf_text_config.num_hidden_layers,
            context_tokens=config.max_model_len,
            thinking=model.thinking,
            thinking_switch=model.thinking_switch,
            **rest,
        )

    def with_changes(self, **changes: Any) -> Self:
        return type(self)(
            **{name: getattr(self, name) for name in type(self).model_fields} | changes
        )

    @cached_property
    def setup(self) -> EngineSetup:
        probes = {name: np.array(rows, np.float32) for name, rows in self.probes.items()}
        return EngineSetup(self.taps, dict(probes), eight_bit=self.eight_bit)

    @cached_property
    def digest(self) -> str:
        parts = [self.identity.model_dump(), self.taps.model_dump(), self.temperature]
        return content_hash([*parts, self.engine_settings, *["eight bits"] * self.eight_bit])

    def key(self, row: Row, channel: Channel | None = None) -> str:
        """That of the row's record, or of its prefill for a channel."""
        variant: object = row.steps
        if row.answer_states:
            variant = [row.steps, row.answer_states, row.key if row.answer else None]
        if channel is not None:
            rows = self.setup.probes.get(channel)
            digest = None if rows is None else hashlib.sha256(rows.tobytes()).hexdigest()
            variant = [channel, self.channels[channel], digest]
        elif self.by_turn:
            variant = ["by turn", variant]
        return content_hash([self.digest, row.request_key, variant])


def _answer_marks(template: Template) -> dict[str, list[int]]:
    """They decide where a record's turns end, and what comes before a supplied answer."""
    _, *others = [h.ids for h in template.headers.headers if h.role == "assistant"] or [()]
    marks = [token for ids in (*others, template.answer_opening) for token in ids]
    return {"answer marks": marks} if marks else {}
