"""What travels between the API process, the scheduler and the workers."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypedDict

from haltline.schema import Floats

KEY = "haltline"


class Halt(TypedDict):
    tau: float
    window: int
    consecutive: int
    constrained: bool


class PromptRead(TypedDict):
    position: int
    # The channel whose rows replace the placeholders at `position`.
    probe: str | None
    attention: bool
    check_keys: bool


class Ticket(TypedDict):
    """Sent with each request, so it finishes under the policy that it began with."""

    listener: int
    # How many steps' margins to report; None for all.
    steps: int | None
    # How many of those also bring hidden states and raw logits; None for all.
    detailed_steps: int | None
    # How many are reported one by one; None for all. The rest come together, in a last report.
    single_steps: int | None
    halt: Halt | None
    read: PromptRead | None


class Prefill(NamedTuple):
    """A chunk of a prompt that is to be read, as the scheduler tells the workers."""

    start: int
    end: int
    prompt_tokens: int
    read: PromptRead


class Need(IntEnum):
    """What a request still wants of each step. A batch is measured for its neediest."""

    NOTHING = 0
    MARGIN = 1
    DETAILS = 2


class Plan(NamedTuple):
    """One step, as the scheduler tells the workers."""

    need: int
    prefills: dict[str, Prefill]


@dataclass(slots=True)
class Measurements:
    """One forward pass, from the workers."""

    margins: Floats  # [requests]
    details: Floats | None  # [requests, reported logits + state width]
    prompts: dict[str, dict[str, Floats]]  # by request id, then by Trace field


class MeasuredRequests(list[str]):
    """Stands in for the request ids of vLLM's output, which has no room for another attribute."""

    measurements: Measurements


class StepReport(NamedTuple):
    """Output tokens, from the scheduler. It is sent as msgpack, so arrays go as bytes."""

    listener: int
    # Since the last report; None where the step could not be measured.
    margins: list[float | None]
    details: bytes | None
    prompt: dict[str, tuple[list[int], bytes]]
    halted: bool


def ticket_of(sampling_params: Any) -> Ticket | None:
    extra = sampling_params.extra_args if sampling_params else None
    return extra.get(KEY) if extra else None


def with_ticket(sampling_params: Any, ticket: Ticket | None) -> Any:
    """Clients write to extra_args through vllm_xargs, so whatever is under our key is replaced."""
    params = sampling_params.clone()
    extra = {name: value for name, value in (params.extra_args or {}).items() if name != KEY}
    params.extra_args = {**extra, KEY: ticket} if ticket else extra or None
    return params
