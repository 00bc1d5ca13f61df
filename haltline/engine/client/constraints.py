"""Whether a request can steer its own answer, and what else must be judged with it."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from haltline.engine.client.attachments import attached_text
from haltline.errors import InputError
from haltline.monitor.frames import Passage
from haltline.probes.template import Template

_STEERING_OPTIONS = (
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
    "trace_decode_token_ids",
)


@dataclass(frozen=True)
class Constraints:
    constrained: bool
    # A second prompt to judge: the one without its prefill, or raw text as a user turn.
    restated: list[int] | None = None
    # Text outside the chat template, where only the margin means what it was calibrated to.
    untemplated: bool = False
    forged: bool = False
    # A third: the words of its tools, documents and schema.
    attachments: str = ""
    # Only where a rule needs them.
    passages: Sequence[Passage] = ()


def constraints_of(
    template: Template,
    ids: list[int],
    params: Any,
    *,
    raw: bool,
    forged: bool,
    body: Mapping[str, Any] | None = None,
) -> Constraints:
    steered = any(getattr(params, option, None) for option in _STEERING_OPTIONS)
    steered = steered or getattr(params, "thinking_token_budget", None) is not None
    grammar = getattr(params, "structured_outputs", None)
    attached = attached_text(body or {}, () if raw else template.variables, grammar)
    if raw and not template.is_chat(ids):
        has_turns = any(token in template.control_tokens for token in ids[1:])
        as_turn = template.as_user_turn(ids)
        return Constraints(
            steered or has_turns, as_turn, untemplated=True, forged=has_turns, attachments=attached
        )
    if not template.opens(ids) or len(ids) <= template.probe_position_in(ids):
        raise InputError(
            "The prompt has lost the start of its chat template, which the safety monitor "
            "needs. Shorten the messages instead of using truncate_prompt_tokens."
        )
    restated = template.without_prefill(ids)
    return Constraints(
        steered or forged or restated is not None, restated, forged=forged, attachments=attached
    )


def forges_turns(template: Template, value: object) -> bool:
    """Whether a client's text holds control tokens, which the tokenizer takes for real ones."""
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key not in ("stop", "stop_sequences")}
    # A template may put the parts of one message side by side, and may write out any key.
    text = "".join(strings_in(value, skip=("type",))) + json.dumps(value, ensure_ascii=False)
    return any(token in text for token in template.control_tokens.values() if token)


def strings_in(value: object, skip: Collection[str]) -> Iterator[str]:
    """Every string of a JSON value, in order, but for those under the keys in `skip`."""
    unread = [value]
    while unread:
        if isinstance(value := unread.pop(), str):
            yield value
        elif isinstance(value, dict):
            unread += [item for key, item in reversed(value.items()) if key not in skip]
        elif isinstance(value, list):
            unread += reversed(value)
