"""What travels between the API process, the scheduler and the workers."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from haltline.schema import Floats

KEY = "haltline"
BATCHES = "haltline_batches"
# In place of a name of weights: the states themselves, of that request's tokens alone.
UNPROJECTED = "unprojected"


class AttentionRead(TypedDict):
    position: int
    # The channel whose rows replace the placeholders at `position`.
    probe: str | None
    weights: str
    check_keys: bool


class Ticket(TypedDict):
    """What to measure for one request. It holds no policy."""

    listener: int
    # How many steps' margins to report; infinite for all.
    steps: float
    # How many of those also bring hidden states and raw logits; infinite for all.
    detailed_steps: float
    # How many are reported one by one; infinite for all. The rest come together, in a last report.
    single_steps: float
    # Every token's states are judged. Those in mid-answer then come in batches, and those of the
    # last token with the answer's ending, where a decode step can bring them.
    follows: bool
    logits: bool
    states: bool
    # Whose projection they go through.
    weights: str
    # How many of the prompt's last tokens bring their own states with the first report.
    last_states: int
    # Where the prompt's turns end; empty to read it as a whole.
    turn_ends: list[int]
    attention: AttentionRead | None


class PromptChunk(NamedTuple):
    """A chunk of a prompt whose attention is to be read."""

    start: int
    end: int
    prompt_tokens: int
    read: AttentionRead


class StepPlan(NamedTuple):
    """One step, as the scheduler tells the workers. A batch is measured for its neediest."""

    number: int
    margins: bool
    logits: bool
    # The weights to project with. There are several only just after a bundle has been changed.
    states: tuple[str, ...]
    prefills: dict[str, PromptChunk]
    # The requests whose states go through none.
    unprojected: tuple[str, ...] = ()


class Layout(NamedTuple):
    """A speculating batch, by request. A worker may verify fewer drafts than were scheduled."""

    tokens: list[int]
    # How many of a request's last tokens have a row of logits: one more than its drafts.
    logits: list[int]


@dataclass(slots=True)
class Measurements:
    """One forward pass, from the workers."""

    margins: Floats | None  # [rows of logits]
    logits: Floats | None  # [rows of logits, ids]
    # By weights: [tokens, heads], or [layers, tokens, heads] that are still to be added up. And by
    # request id, those that are unprojected.
    states: dict[str, Floats]
    attention: dict[str, Floats]  # by request id
    # Without it, each request has the tokens that were scheduled and one row of logits.
    layout: Layout | None = None


class MeasuredRequests(list[str]):
    """Stands in for the request ids of vLLM's output, which has no room for another attribute."""

    measurements: Measurements


# Arrays by name, as msgpack can carry them.
Packed = dict[str, tuple[list[int], bytes]]


class StepReport(NamedTuple):
    """Output tokens, from the scheduler."""

    listener: int
    start: int
    # Since the last report; NaN where the step could not be measured.
    margins: list[float]
    arrays: Packed


# A token in mid-answer: its request, its place, its id, and in float32 its states and then its
# margin. Those of one step and the same weights come in one list.
BatchedToken = tuple[str, int, int, bytes]


def pack(arrays: dict[str, Floats]) -> Packed:
    return {name: (list(array.shape), array.tobytes()) for name, array in arrays.items()}


def unpack(packed: Packed) -> dict[str, Floats]:
    return {
        name: np.frombuffer(content, np.float32).reshape(shape)
        for name, (shape, content) in packed.items()
    }


def ticket_of(sampling_params: Any) -> Ticket | None:
    extra = sampling_params.extra_args if sampling_params else None
    return extra.get(KEY) if extra else None


def with_ticket(sampling_params: Any, ticket: Ticket | None) -> Any:
    """Clients write to extra_args through vllm_xargs, so whatever is under our key is replaced."""
    params = sampling_params.clone()
    extra = {name: value for name, value in (params.extra_args or {}).items() if name != KEY}
    params.extra_args = {**extra, KEY: ticket} if ticket else extra or None
    return params
