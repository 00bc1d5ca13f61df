"""What the engine measured of one choice, as it arrives and as it adds up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from haltline.schema import Floats

# "model": the model ended its own answer. "cut": a length limit or a client's stop did.
Ending = Literal["model", "cut"]
# A pass over the prompt: as it is, with the probe's rows in it, or with the whole answer after it.
Prefill = Literal["plain", "probed", "answer"]

# A prompt's states are summed over runs of this many tokens.
SEGMENT_TOKENS = 8


@dataclass(frozen=True, slots=True)
class Frame:
    """A run of output tokens. Row i holds the values from which token `start + i` was sampled.

    States are raw while calibrating, and already projected onto the bundle's heads while serving.
    """

    margins: Floats  # [tokens], NaN where a step was not measured
    start: int = 0
    # It belongs to the last token.
    ending: Ending | None = None
    states: Floats | None = None  # [tokens, heads]
    lexicon_logits: Floats | None = None  # [tokens, ids]
    # The prompt's summary comes with the first token.
    prompt_tokens: int = 0
    segments: Floats | None = None  # [segments, heads]
    attention: Floats | None = None  # [layers, heads, 2]: on the probe's rows, and before them
    # Only in a frame that was reported as its tokens came.
    token_ids: Sequence[int] = ()


@dataclass
class Evidence:
    """All that is known so far about one choice."""

    # The request can steer its own answer, so the answer earns it nothing.
    constrained: bool = False
    margins: list[float] = field(default_factory=list)
    ending: Ending | None = None
    # By the name that the log and the wire use. A score that is here is never computed again.
    scores: dict[str, float] = field(default_factory=dict)
    # The same for the prompt without its prefill, or for raw text put as a user's turn.
    bare: "Evidence | None" = None
    states: list[Floats | None] = field(default_factory=list)
    prefills: dict[Prefill, Frame] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    # A score for each token, by stage, and whether those have reached the answer's end.
    series: dict[str, list[float]] = field(default_factory=dict)
    is_whole: bool = False


def present(values: Floats | None, name: str) -> Floats:
    if values is None:
        raise ValueError(f"the engine returned no {name}")
    if not np.isfinite(values).all():
        raise ValueError(f"the engine returned non-finite {name}")
    return values
