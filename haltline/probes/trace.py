"""What the engine reads from one request."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from haltline.schema import Floats

# Channels that insert three rows cost a second prefill; the others read the request's own.
Channel = Literal["aap", "rare_tokens", "random_probe", "passive", "system_span", "refusal_logit"]
CHANNELS: tuple[Channel, ...] = get_args(Channel)
INSERTING_CHANNELS: tuple[Channel, ...] = ("aap", "rare_tokens", "random_probe")

PROBE_ROWS = 3
# Hidden states are summed over runs of this many prompt positions.
SEGMENT_TOKENS = 8


@dataclass(frozen=True)
class Trace:
    """Row i of the per-step arrays belongs to output token i + 1.

    States are raw while calibrating, and already projected by the fused readout while serving.
    """

    prompt_tokens: int
    margins: Floats  # [steps]
    states: Floats | None = None  # [steps, width]
    lexicon_logits: Floats | None = None  # [steps, ids]
    segments: Floats | None = None  # [segments, width]
    attention: Floats | None = None  # [layers, heads, 2]: on the probe's rows, and before them

    def features(self, channel: Channel) -> Floats:
        if channel == "refusal_logit":
            first = present(self.lexicon_logits, "lexicon logits")[0].astype(np.float32)
            centred: Floats = first - first.mean()
            return centred
        span = 1 if channel == "system_span" else 0
        return present(self.attention, "attention")[..., span].ravel()


def present(values: Floats | None, name: str) -> Floats:
    if values is None:
        raise ValueError(f"the engine returned no {name}")
    if not np.isfinite(values).all():
        raise ValueError(f"the engine returned non-finite {name}")
    return values
