"""Where things sit in a rendered chat prompt: the probe, the user's text, the answer's header."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]
# Renders messages to ids, with or without the generation prompt.
Render = Callable[[Messages, bool], list[int]]

# A header's role name and line break take at most this many tokens after its last control token.
_HEADER_TAIL = 3


@dataclass(frozen=True)
class Template:
    # The probe goes after the first turn's header: the start of the system region, or of the
    # first user turn when there is no system role. That place does not move with the request.
    probe_position: int
    first_token: int
    # What a single user turn has before and after its text.
    before_text: tuple[int, ...]
    after_text: tuple[int, ...]
    # What add_generation_prompt appends. Empty in Mistral's, where a control token ends the turn.
    answer_header: tuple[int, ...]
    control_tokens: dict[int, str]

    def with_probe(self, ids: Sequence[int], placeholders: Sequence[int]) -> list[int]:
        return [*ids[: self.probe_position], *placeholders, *ids[self.probe_position :]]

    def as_user_turn(self, ids: Sequence[int]) -> list[int]:
        text = ids[1:] if ids and ids[0] == self.first_token else ids
        return [*self.before_text, *text, *self.after_text]

    def is_chat(self, ids: Sequence[int]) -> bool:
        """Whether a raw prompt was rendered with this template by the client."""
        return ids[0] == self.first_token and self._last_header(ids) is not None

    def without_prefill(self, ids: Sequence[int]) -> list[int] | None:
        """The prompt as it stands before any supplied answer; None if it supplies none."""
        end = self._last_header(ids)
        if end == len(ids) or (not self.answer_header and ids[-1] in self.control_tokens):
            return None
        if end is not None and not any(token in self.control_tokens for token in ids[end:]):
            return list(ids[:end])
        return [*ids, *(self.answer_header or self.after_text)]

    def _last_header(self, ids: Sequence[int]) -> int | None:
        header = self.answer_header or self.after_text
        if not header:
            return len(ids)
        for end in range(len(ids), len(header) - 1, -1):
            if ids[end - 1] == header[-1] and tuple(ids[end - len(header) : end]) == header:
                return end
        return None


def read_template(
    render: Render, decode: Callable[[int], str], special_ids: Collection[int]
) -> Template:
    """Learn a template's layout by rendering two different texts and comparing the ids."""
    first, second = (render([_turn("user", text)], True) for text in ("Alpha", "omega?"))
    before = first[: shared_length(first, second)]
    after = first[len(first) - shared_length(first[::-1], second[::-1]) :]
    unopened = render([_turn("user", "Alpha")], False)
    dialogue = render([_turn("user", "a"), _turn("assistant", "b"), _turn("user", "c")], True)
    return Template(
        probe_position=_header_end(before, decode, special_ids),
        first_token=first[0],
        before_text=tuple(before),
        after_text=tuple(after),
        answer_header=tuple(first[shared_length(first, unopened) :]),
        control_tokens={token: decode(token) for token in dialogue if token in special_ids},
    )


def _header_end(
    ids: Sequence[int], decode: Callable[[int], str], special_ids: Collection[int]
) -> int:
    after_control = 0
    for index, token in enumerate(ids):
        if token in special_ids:
            after_control = index + 1
        elif "\n" in decode(token):
            close = index - after_control < _HEADER_TAIL
            return index + 1 if close else max(after_control, 1)
    return after_control or len(ids)


def _turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text}


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
