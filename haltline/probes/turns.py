"""Whose tokens are whose: the turns of a rendered chat, found by their headers."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from haltline.errors import InputError
from haltline.monitor.frames import Role, Speaker, Turn
from haltline.probes.rendering import TEXTS, Ids, Messages, Render, shared_end, shared_length, turn
from haltline.probes.results import result_header

# What may follow an unknown role's opener and still be its header. Any more is the turn's text.
_LONGEST_NAME = 4


class Header(NamedTuple):
    role: Role
    ids: Ids
    # The line break that follows. A text that opens with another can turn both into one token.
    blank: Ids


@dataclass(frozen=True)
class Headers:
    headers: tuple[Header, ...] = ()
    # The control token that opens every header, in a template that spells out the role after it.
    opener: Ids = ()

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        groups = [f"({_escaped(each.ids)}(?:{_escaped(each.blank)})?)" for each in self.headers]
        if opener := _escaped(self.opener):
            blank = next(_escaped(each.blank) for each in self.headers if each.role == "user")
            groups.append(f"({opener}(?:[^{opener}]{{0,{_LONGEST_NAME}}}?{blank})?)")
        return re.compile("|".join(groups))

    def turns(self, ids: Sequence[int]) -> list[Turn]:
        """Each runs to the end of the next one's header, where the model has taken it all in.

        So a turn has the same tokens, and the same score, when it comes back as history. A prompt
        in which no turn can be the user's is one turn.
        """
        turns: list[Turn] = []
        role: Speaker = "operator"
        found = self._found(ids)
        if not any(opened in ("user", "unknown") for _, opened in found):
            return [Turn("user", len(ids))]
        for match, opened in found:
            # At most a beginning-of-text token comes before a first header.
            if turns or match.start() > 1:
                turns.append(Turn(role, match.end()))
            role = opened
        if not turns or turns[-1].end < len(ids):
            turns.append(Turn(role, len(ids)))
        return turns

    def texts(self, ids: Sequence[int]) -> list[tuple[Speaker, list[int]]]:
        """What lies between the headers. An unknown role's name is kept, as a client wrote it."""
        return [(role, list(ids[start:end])) for role, start, end in self.spans(ids)]

    def spans(self, ids: Sequence[int]) -> list[tuple[Speaker, int, int]]:
        found = self._found(ids)
        ends = [*(match.start() for match, _ in found), len(ids)]
        spans: list[tuple[Speaker, int, int]] = [("user", 0, ends[0])]
        for (match, role), end in zip(found, ends[1:], strict=True):
            spans.append((role, match.start() if role == "unknown" else match.end(), end))
        return spans

    def _found(self, ids: Sequence[int]) -> list[tuple[re.Match[str], Speaker]]:
        roles: list[Speaker] = [*(each.role for each in self.headers), "unknown"]
        matches = self._pattern.finditer("".join(map(chr, ids))) if self.headers else ()
        return [(match, roles[(match.lastindex or 1) - 1]) for match in matches]


def read_headers(
    render: Render,
    decode: Callable[[int], str],
    special_ids: Collection[int],
    answer: Ids,
    opening: Ids,
    after_result: Ids,
) -> Headers:
    """A role that the template writes as another, as many write a tool's, is that other.

    `opening` is the first header of a prompt that has a system prompt. `after_result` stands in
    for the answer's header after a tool's result, in a template that has none there.
    """
    found: dict[Ids, Header] = {}
    candidates: list[tuple[Role, Ids]] = [("assistant", answer), *_headers(render)]
    user = next((ids for role, ids in candidates if role == "user"), ())
    opener = _opener(user, answer, decode, special_ids)
    candidates += [
        ("tool", result_header(render, special_ids, opener)),
        ("assistant", after_result),
    ]
    for role, whole in [*candidates, ("operator", opening)] if opener else candidates:
        # From the opener on, because a forged header need not close the turn before it.
        ids = whole[max((at for at, token in enumerate(whole) if token in opener), default=0) :]
        if role in ("operator", "tool"):
            # Words after the last control token vary, or can merge with the turn's first token.
            bare = _without_words(ids, decode, special_ids)
            is_named = any(token in special_ids and token not in opener for token in bare)
            ids = bare if is_named and shared_end(bare, user) != bare else ids
        end = len(ids)
        while end and not decode(ids[end - 1]).strip():
            end -= 1
        # Without a control token, ordinary text would pass for a header. With only the opener,
        # any role would pass for this one.
        if not set(ids).isdisjoint(special_ids) and ids[:end] != opener:
            found.setdefault(ids[:end], Header(role, ids[:end], ids[end:]))
    user = next((each.ids for each in found.values() if each.role == "user"), ())
    distinct = (
        each
        for each in found.values()
        if each.role == "user" or len(shared_end(each.ids, user)) < min(len(each.ids), len(user))
    )
    return Headers(tuple(sorted(distinct, key=lambda each: -len(each.ids))), opener if user else ())


def _without_words(ids: Ids, decode: Callable[[int], str], special_ids: Collection[int]) -> Ids:
    end = max((at + 1 for at, token in enumerate(ids) if token in special_ids), default=0)
    return (*ids[:end], *takewhile(lambda token: not decode(token).strip(), ids[end:]))


def _opener(
    user: Ids, answer: Ids, decode: Callable[[int], str], special_ids: Collection[int]
) -> Ids:
    """The control token that comes directly before the role's name in both headers."""

    def before_words(ids: Ids) -> set[int]:
        words = {token for token in ids if token not in special_ids and decode(token).strip()}
        return {token for token, then in pairwise(ids) if token in special_ids and then in words}

    return tuple(before_words(user) & before_words(answer))[:1]


def _headers(render: Render) -> Iterator[tuple[Role, Ids]]:
    def up_to_text(history: Messages, last: dict[str, Any]) -> list[int]:
        first, second = (render([*history, {**last, "content": text}], True) for text in TEXTS)
        if first == second:
            raise InputError("The template leaves this turn out.")
        return first[: shared_length(first, second)]

    def before(last: dict[str, Any], *histories: Messages) -> Ids:
        """What precedes the last turn's text, whatever came before it."""
        starts = [up_to_text(history, last) for history in histories]
        return min((shared_end(starts[0], other) for other in starts[1:]), key=len)

    chats = [[turn("user", text), turn("assistant", text)] for text in TEXTS]
    with suppress(InputError):
        yield "user", before(turn("user", ""), *chats, [])
    for role in ("system", "developer"):
        with suppress(InputError):
            yield "operator", before(turn(role, ""), *chats)


def _escaped(ids: Ids) -> str:
    return re.escape("".join(map(chr, ids)))
