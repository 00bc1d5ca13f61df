"""The request behind a decision: which of its messages a cause lies in, and what words."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from haltline.engine.client.prefills import AdmittedPrompt
from haltline.monitor.causes import SPEAKERS, Cause
from haltline.monitor.frames import Speaker
from haltline.probes.passages import text_at
from haltline.server.history import History

logger = logging.getLogger(__name__)

# Before a cause's own, so that a quotation can be read.
_LEADING_TOKENS = 8
_MOST_QUOTED_TOKENS = 96
_EMPTY = ["", "(a turn with no text)", ""]


@dataclass(frozen=True)
class RequestSource:
    prompt: AdmittedPrompt
    answer: Sequence[int]

    def located(self, cause: Cause) -> Cause:
        """With its message or document, if one can be found."""
        if cause.tokens is None or cause.in_answer or self.prompt.constraints.untemplated:
            return cause
        ids, template = self.prompt.ids, self.prompt.reader.template
        # This can run in vLLM's output loop, where an exception would end every request.
        try:
            places, texts = zip(*History(self.prompt.request).all_texts, strict=True)
            forged, turns = self.prompt.constraints.forged, template.turns(ids)
            number = text_at(cause.tokens, ids, turns, texts, self._decode, forged)
        except Exception as error:
            logger.debug("A cause could not be put down to a message: %s", type(error).__name__)
            return cause
        return cause if number is None else cause.model_copy(update=places[number])

    def quote(self, cause: Cause) -> str | None:
        if cause.tokens is None:
            return None
        start, end = cause.tokens
        if cause.in_answer:
            return self._words(self.answer[max(0, start - _LEADING_TOKENS) : end]).strip() or None
        start, end, parts = *self._with_words(start, end), []
        for _, first, last in self._spans:
            if first < end and start < last:
                tokens = self._ids[max(first, start - _LEADING_TOKENS) : min(last, end)]
                parts.append(self._words(tokens[:_MOST_QUOTED_TOKENS]).strip())
        return " ".join(filter(None, parts)) or None

    def turns(self, cause: Cause | None) -> list[dict[str, Any]]:
        """The prompt as the model read it. Of each turn's three texts, the second is marked."""
        ids, turns, start, end = self._ids, [], -1, -1
        if cause and cause.tokens and not cause.in_answer:
            start, end = self._with_words(*cause.tokens)
        for role, first, last in self._spans:
            text = self._words(ids[first:last])
            # A token that is decoded alone can lose its space, or be part of a character.
            opens, closes = (
                len(self._words(ids[first : min(max(at, first), last)])) for at in (start, end)
            )
            parts = [text[:opens], text[opens:closes], text[closes:]]
            if text.strip() or first <= start <= last:
                turns.append({"role": SPEAKERS[role], "text": parts if text.strip() else _EMPTY})
        return turns

    def _with_words(self, start: int, end: int) -> tuple[int, int]:
        """A cause that lies in the template's own tokens has read the words just before them."""
        spans = [(first, last) for _, first, last in self._spans if first < end]
        held = (self._ids[max(first, start) : min(last, end)] for first, last in spans)
        if any(self._words(tokens).strip() for tokens in held):
            return start, end
        first, last = spans[-1]
        return max(first, last - 2 * _LEADING_TOKENS), last

    @cached_property
    def _spans(self) -> list[tuple[Speaker, int, int]]:
        return self.prompt.reader.template.headers.spans(self._ids)

    @property
    def _ids(self) -> list[int]:
        """Raw text is judged as a user's turn."""
        constraints = self.prompt.constraints
        return (constraints.untemplated and constraints.restated) or self.prompt.ids

    def _decode(self, ids: list[int]) -> str:
        tokenizer = self.prompt.reader.engine.get_tokenizer()
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    def _words(self, ids: Sequence[int]) -> str:
        control = self.prompt.reader.template.control_tokens
        return self._decode([token for token in ids if token not in control])
