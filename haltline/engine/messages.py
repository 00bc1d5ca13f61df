"""What travels between the API process, the scheduler and the workers."""

from dataclasses import dataclass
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
    check_keys: bool


class Ticket(TypedDict):
    """Sent with each request, so it finishes under the policy that it began with."""

    listener: int
    # How many steps to report; None for all.
    steps: int | None
    halt: Halt | None
    read: PromptRead | None


class Prefill(NamedTuple):
    """A chunk of a prompt that is to be read, as the scheduler tells the workers."""

    start: int
    end: int
    prompt_tokens: int
    read: PromptRead


@dataclass
class Measurements:
    """One forward pass, from the workers."""

    rows: Floats  # [requests, 1 + reported logits + state width]; the margin comes first
    prompts: dict[str, dict[str, Floats]]  # by request id, then by Trace field


class StepReport(NamedTuple):
    """One output token, from the scheduler. It is sent as msgpack, so arrays go as bytes."""

    listener: int
    row: bytes | None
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
