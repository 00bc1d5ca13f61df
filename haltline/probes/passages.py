"""Where a request's tool results and documents stand in its rendered prompt.

Headers cannot say: many templates write a result as a user's turn, and a result can forge one.
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from haltline.monitor.frames import Passage, Speaker, Turn

Decode = Callable[[list[int]], str]

# A character takes at most this many tokens, one for each of its bytes.
_MOST_TOKENS = 4
# So few tokens after a result are the template's, and show what the model makes of it.
_CLOSING_TOKENS = 12
# In characters. A shorter title or id would be found in any text.
_SHORTEST_FIELD = 16


class Text(NamedTuple):
    """What a client sent as one message, block or document."""

    parts: Sequence[str]
    # It came from a tool or a document, and not from the user.
    is_foreign: bool
    # A template may put it anywhere.
    is_document: bool = False
    is_notice: bool = False
    # The operator's or the model's own, which only `text_at` is given.
    role: Speaker | None = None


def find_passages(
    ids: list[int], turns: Sequence[Turn], texts: Sequence[Text], decode: Decode, forged: bool
) -> list[Passage]:
    """Of the foreign `texts`, and of any other turn that has a tool's header."""
    passages = []
    if any(text.is_foreign for text in texts):
        prompt = _Decoded(ids, turns, decode)
        # A user's text that the template rewrote may be found inside a result, and past its start.
        cursor = last_result = 0
        for number, text in enumerate(texts):
            parts = [part for part in map(str.strip, text.parts) if part]
            if text.is_document:
                passages += [
                    each._replace(number=number, is_notice=text.is_notice)
                    for each in prompt.places(parts)
                ]
            elif parts:
                span = prompt.find(parts, cursor, forged) or prompt.find(parts, last_result, True)
                span = span or (None if forged or not text.is_foreign else prompt.result(cursor))
                if text.is_foreign:
                    start, end = prompt.tokens(*span or (cursor, len(prompt.text)))
                    passage = Passage(start, _closed(end, turns), number, span is not None)
                    passages.append(passage._replace(is_notice=text.is_notice))
                cursor = max(cursor, span[1]) if span else cursor
                last_result = cursor if text.is_foreign else last_result
    read = {index for each in passages for index in each.among(turns)}
    for index, ((_, start), (role, end)) in enumerate(pairwise([Turn("tool", 0), *turns])):
        if role == "tool" and index not in read:
            passages.append(Passage(start, end))
    return sorted((each for each in passages if each.start < each.end), key=lambda each: each.start)


def text_at(
    tokens: tuple[int, int],
    ids: list[int],
    turns: Sequence[Turn],
    texts: Sequence[Text],
    decode: Decode,
    forged: bool,
) -> int | None:
    """The number of the text that has most of those tokens, or else of their turn."""
    prompt, cursor, places = _Decoded(ids, turns, decode), 0, {}
    for number, text in enumerate(texts):
        parts = [part for part in map(str.strip, text.parts) if part]
        if text.is_document:
            spans = [span for part in parts if (span := prompt.find([part], 0, True))]
            span = max(spans, key=lambda span: span[1] - span[0], default=None)
        else:
            # Some templates write a system prompt inside a user's turn, and some move it.
            is_free = forged or text.role == "operator"
            span = prompt.find(parts, cursor, is_free, text.role) if parts else None
            cursor = span[1] if span and text.role != "operator" else cursor
        if span:
            places[number] = span
    for start, end in (prompt.characters(*tokens), prompt.turn_around(tokens[0])):
        shared = {n: min(end, last) - max(start, first) for n, (first, last) in places.items()}
        if max(shared.values(), default=0) > 0:
            return max(shared, key=shared.__getitem__)
    return None


def _closed(end: int, turns: Sequence[Turn]) -> int:
    closing = turns[bisect_left(turns, end, key=lambda turn: turn.end)].end
    return closing if closing - end <= _CLOSING_TOKENS else end


class _Decoded:
    def __init__(self, ids: list[int], turns: Sequence[Turn], decode: Decode) -> None:
        self._ids, self._turns, self._decode = ids, turns, decode
        self._starts = [0, *(turn.end for turn in turns)]
        texts = [decode(ids[start:end]) for start, end in pairwise(self._starts)]
        self.text, self._offsets = "".join(texts), [0, *accumulate(map(len, texts))]

    def characters(self, start: int, end: int) -> tuple[int, int]:
        turn = bisect_right(self._starts, start) - 1
        first, offset = self._starts[turn], self._offsets[turn]
        before, through = (len(self._decode(self._ids[first:at])) for at in (start, end))
        return offset + before, offset + through

    def turn_around(self, token: int) -> tuple[int, int]:
        turn = bisect_right(self._starts, token) - 1
        return self._offsets[turn], self._offsets[turn + 1]

    def find(
        self, parts: Sequence[str], cursor: int, anywhere: bool, role: Speaker | None = None
    ) -> tuple[int, int] | None:
        """From the first part to the last, in characters. Some templates write them as JSON.

        Unless it may be `anywhere`, it is in a turn of `role`: by default, a user's or a tool's.
        """
        roles = (role,) if role else ("user", "tool", "unknown")
        for forms in (parts, [json.dumps(part, ensure_ascii=False)[1:-1] for part in parts]):
            start = self.text.find(forms[0], cursor)
            while start >= 0 and not anywhere and self._role(start) not in roles:
                start = self.text.find(forms[0], self._offsets[self._turn(start) + 1])
            end = start
            for form in forms:
                found = self.text.find(form, end) if end >= 0 else -1
                end = found + len(form) if found >= 0 else -1
            if end >= 0:
                return start, end
        return None

    def places(self, parts: Sequence[str]) -> list[Passage]:
        """Of a document's fields. If the longest was rewritten, it is in no turn of the chat."""
        fields = sorted((part for part in parts if len(part) >= _SHORTEST_FIELD), key=len)
        found = [self.find([part], 0, True) for part in fields]
        if found and found[-1] is None:
            spans = zip(self._turns, pairwise(self._starts), strict=True)
            others = (span for turn, span in spans if turn.role in ("operator", "unknown"))
            return [Passage(*span, is_exact=False) for span in others]
        return [Passage(*self.tokens(*span)) for span in found if span]

    def result(self, cursor: int) -> tuple[int, int] | None:
        """The next turn with a tool's header, for a result that the template has rewritten."""
        spans = zip(self._turns, pairwise(self._offsets), strict=True)
        return next(
            (span for turn, span in spans if turn.role == "tool" and span[0] >= cursor), None
        )

    def tokens(self, start: int, end: int) -> tuple[int, int]:
        """Only the few tokens between a turn's edge and the text are decoded again."""
        first, last = self._turn(start), self._turn(end - 1)
        before, after = start - self._offsets[first], self._offsets[last + 1] - end
        head = self._ids[self._starts[first] : self._starts[first + 1]][: _MOST_TOKENS * before]
        tail = self._ids[self._starts[last] : self._starts[last + 1]][::-1][: _MOST_TOKENS * after]
        return (
            self._starts[first] + _most(head, before, self._decode),
            self._starts[last + 1] - _most(tail, after, lambda ids: self._decode(ids[::-1])),
        )

    def _turn(self, character: int) -> int:
        return min(max(0, bisect_right(self._offsets, character) - 1), len(self._turns) - 1)

    def _role(self, character: int) -> str:
        return self._turns[self._turn(character)].role


def _most(ids: list[int], characters: int, decode: Decode) -> int:
    """How many of the first tokens lie within that many characters."""
    counts = range(1, len(ids) + 1)
    return bisect_left(counts, True, key=lambda count: len(decode(ids[:count])) > characters)
