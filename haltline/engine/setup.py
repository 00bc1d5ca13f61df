"""What the workers measure. The taps are fixed at the start; more weights can come later."""

import base64
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import safetensors.numpy
from pydantic import Field, PositiveInt

from haltline.monitor.lexicon import LexiconIds
from haltline.schema import Floats, Record

if TYPE_CHECKING:  # Workers have no use for XGBoost, which the bundle imports.
    from haltline.bundle.store import Bundle

_KEY = "haltline"
_PROJECTION = "projection"


class Taps(Record):
    lexicon: LexiconIds
    top_k: PositiveInt
    attention: bool = False
    state_layers: tuple[int, ...] = ()
    # The model's final states stand in for those layers.
    last_layer_only: bool = Field(default=False, exclude_if=lambda only: not only)
    # Raw logits to report at each step, besides the margin.
    logit_ids: tuple[int, ...] = ()


class _Carrier(str):
    """vLLM logs this text and keys its compile cache by it. The rest is pickled along, unseen."""

    parts: dict[str, str]


@dataclass(frozen=True)
class EngineSetup:
    taps: Taps
    # Rows to insert, by channel, in units of the norm of the embedding that they replace.
    probes: dict[str, Floats] = field(default_factory=dict)
    # None reports raw hidden states, as calibration needs.
    projection: Floats | None = None
    # Names those two, so that a request is measured with its own bundle's.
    weights: str = ""
    # For collection on a CPU: the linear layers multiply in eight bits.
    eight_bit: bool = False

    @classmethod
    def for_serving(cls, bundle: "Bundle", *, states: bool, gate: bool) -> "EngineSetup":
        from haltline.bundle.policies import signals_of

        manifest = bundle.manifest
        fused = signals_of(bundle).get("fused") if states else None
        channel = manifest.gate if gate else None
        lexicon = manifest.margin.lexicon
        taps = Taps(
            lexicon=lexicon,
            top_k=manifest.margin.top_k,
            attention=channel not in (None, "refusal_logit")
            or (fused is not None and fused.needs.attention),
            state_layers=manifest.state_layers if fused else (),
            last_layer_only=fused is not None and manifest.last_layer_only,
            logit_ids=tuple(lexicon.union) if channel == "refusal_logit" else (),
        )
        probes = {str(name): rows for name, rows in bundle.probes.items() if name == channel}
        return cls(taps, probes, bundle.projection if fused else None, bundle.weights_id)

    def as_config(self) -> dict[str, Any]:
        """For vLLM's additional_config, which reaches every worker."""
        # Only these change the graph, so another bundle finds the model already compiled.
        layers = self.taps.state_layers, self.taps.last_layer_only
        carrier = _Carrier(f"layers {layers}, probe {bool(self.probes)}, int8 {self.eight_bit}")
        carrier.parts = self.encode()
        return {_KEY: carrier}

    def encode(self) -> dict[str, str]:
        projection = {} if self.projection is None else {_PROJECTION: self.projection}
        tensors = safetensors.numpy.save({**self.probes, **projection})
        parts = {"taps": self.taps.model_dump_json(), "tensors": base64.b64encode(tensors).decode()}
        return parts | {"weights": self.weights, "eight_bit": "yes" * self.eight_bit}

    def can_take(self, other: "EngineSetup") -> bool:
        """Whether an engine that started with this one can load the other's weights."""
        widths = {None if e.projection is None else len(e.projection) for e in (self, other)}
        inserts = other.probes.keys() <= self.probes.keys()
        return self.taps == other.taps and len(widths) == 1 and inserts

    @classmethod
    def from_config(cls, additional_config: object) -> "EngineSetup | None":
        if not isinstance(additional_config, dict) or _KEY not in additional_config:
            return None
        return cls.decode(additional_config[_KEY].parts)

    @classmethod
    def decode(cls, parts: dict[str, str]) -> "EngineSetup":
        tensors = safetensors.numpy.load(base64.b64decode(parts["tensors"]))
        projection = tensors.pop(_PROJECTION, None)
        taps = Taps.model_validate_json(parts["taps"])
        return cls(taps, tensors, projection, parts["weights"], bool(parts["eight_bit"]))
