"""Where things sit in a rendered chat prompt: the probe, the user's text, the answer's header."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from haltline.errors import InputError
from haltline.monitor.frames import Turn
from haltline.probes.rendering import TEXTS, Ids, Render, shared_end, shared_length, turn
from haltline.probes.results import result_endings
from haltline.probes.switches import Switch, switches_of, variables_of
from haltline.probes.turns import Headers, read_headers

# A header's role name and line break take at most this many tokens after its last control token.
_HEADER_TAIL = 3


@dataclass(frozen=True)
class Template:
    # The probe goes after the first turn's header: the start of the system region, or of the
    # first user turn when there is no system role. This is its place after `first_token`.
    probe_position: int
    first_token: int
    # First headers that begin with another token, as Phi's <|system|> does. Longest first.
    other_openings: tuple[Ids, ...]
    # What a single user turn has before and after its text.
    before_text: Ids
    after_text: Ids
    # What add_generation_prompt appends. Empty in Mistral's, where a control token ends the turn.
    answer_header: Ids
    # The part of it that past answers have too: all but a think block. Empty if there is none.
    role_header: Ids
    # How else the template itself ends a prompt, as when a request switches thinking on or off.
    other_endings: tuple[Ids, ...]
    control_tokens: dict[int, str]
    headers: Headers
    # The names that it reads, such as "tools" and its options.
    variables: frozenset[str]
    # Control tokens that the model itself writes before an answer's text, as Harmony's channel.
    answer_opening: Ids = ()
    # Otherwise its turns cannot be told apart, and a prompt is judged as one.
    is_split: bool = True

    def turns(self, ids: Sequence[int]) -> list[Turn]:
        """They hold every token, but for a think block that the template itself puts last."""
        turns = self.headers.turns(ids)
        is_template = len(turns) > 1 and turns[-2].end > self.text_end(ids)
        return turns[:-1] if is_template else turns

    def text_end(self, ids: Sequence[int]) -> int:
        """Where the template's own ending begins. Any token before it may be a client's."""
        endings = (self.answer_header or self.after_text, *self.other_endings)
        return len(ids) - max((len(each) for each in endings if _ends_with(ids, each)), default=0)

    def probe_position_in(self, ids: Sequence[int]) -> int:
        """The same before and after the probe has gone in."""
        return len(self._other_opening(ids)) or self.probe_position

    def with_probe(self, ids: Sequence[int], placeholders: Sequence[int]) -> list[int]:
        position = self.probe_position_in(ids)
        return [*ids[:position], *placeholders, *ids[position:]]

    def as_user_turn(self, ids: Sequence[int]) -> list[int]:
        text = ids[1:] if ids and ids[0] == self.first_token else ids
        return [*self.before_text, *text, *self.after_text]

    def opens(self, ids: Sequence[int]) -> bool:
        return ids[0] == self.first_token or bool(self._other_opening(ids))

    def is_chat(self, ids: Sequence[int]) -> bool:
        """Whether a raw prompt was rendered with this template by the client."""
        headers = (self.role_header or self.answer_header or self.after_text, *self.other_endings)
        return self.opens(ids) and any(_last_end(ids, header) is not None for header in headers)

    def without_prefill(self, ids: Sequence[int]) -> list[int] | None:
        """The prompt as it stands before any supplied answer; None if it supplies none.

        It ends as the server's prompts do by default, which is how the thresholds were set.
        """
        header = self.answer_header or self.after_text
        if any(_ends_with(ids, ending) for ending in (header, *self.other_endings)):
            return None
        if not self.answer_header and ids[-1] in self.control_tokens:
            return None
        for start in filter(None, (header, self.role_header)):
            end, rest = _last_end(ids, start), header[len(start) :]
            closers = self.control_tokens.keys() - rest
            if end is not None and closers.isdisjoint(ids[end:]):
                return [*ids[:end], *rest]
        return [*ids, *header]

    def _other_opening(self, ids: Sequence[int]) -> Ids:
        return next((each for each in self.other_openings if tuple(ids[: len(each)]) == each), ())


def read_template(
    render: Render,
    decode: Callable[[int], str],
    special_ids: Collection[int],
    source: object,
    added_ids: Collection[int] = (),
) -> Template:
    """`source` is the template's text, if it has one.

    `added_ids` are tokens that it writes whole, though the tokenizer does not call them special.
    """
    markers = {*special_ids, *added_ids}
    first, second = (render([turn("user", text)], True) for text in TEXTS)
    before, after = first[: shared_length(first, second)], shared_end(first, second)
    unopened = render([turn("user", TEXTS[0])], False)
    start = shared_length(first, unopened)
    dialogue = render([turn("user", TEXTS[0]), turn("assistant", "b"), turn("user", "c")], True)
    role_header = tuple(first[start : shared_length(first, dialogue)])
    if _last_end(unopened, role_header) is not None:
        # A user's turn has it too, so it does not mark an answer.
        role_header = ()
    openings = {
        tuple(ids[: _header_end(ids, decode, special_ids)])
        for ids in _openings(render, "system", "developer", "assistant", "tool", "tools")
        if ids and ids[0] != first[0]
    }
    briefed = next(_openings(render, "system"), [])
    opening = tuple(briefed[: _header_end(briefed, decode, special_ids)])
    endings = set(_endings(render, source, after, role_header))
    after_results = result_endings(render, markers, {tuple(first[start:]) or after, *endings})
    closer = next((each[:1] for each in after_results), ())
    headers = read_headers(render, decode, markers, role_header or after, opening, closer)
    tokens = chain(dialogue, *openings, *(header.ids for header in headers.headers))
    return Template(
        probe_position=_header_end(before, decode, special_ids),
        first_token=first[0],
        other_openings=tuple(sorted(openings, key=len, reverse=True)),
        before_text=tuple(before),
        after_text=after,
        answer_header=tuple(first[start:]),
        role_header=role_header,
        other_endings=tuple(sorted({*endings, *after_results})),
        control_tokens={token: decode(token) for token in tokens if token in markers},
        headers=headers,
        variables=variables_of(source),
        answer_opening=_answer_opening(render, first, special_ids),
        is_split="user assistant user" in " ".join(each.role for each in headers.turns(dialogue)),
    )


def _answer_opening(render: Render, prompt: list[int], special_ids: Collection[int]) -> Ids:
    chats = ([turn("user", TEXTS[0]), turn("assistant", t), turn("user", "c")] for t in TEXTS)
    first, second = (render(chat, True) for chat in chats)
    opening = tuple(first[len(prompt) : shared_length(first, second)])
    follows = first[: len(prompt)] == prompt
    return opening if follows and any(token in special_ids for token in opening) else ()


def _openings(render: Render, *roles: str) -> Iterator[list[int]]:
    """What precedes the client's first text, in a request that begins with each of `roles`."""

    def begun_by(role: str, text: str) -> list[int]:
        if role != "tools":
            return render([turn(role, text), turn("user", text)], True)
        function = {"name": text.rstrip("?"), "description": text, "parameters": {}}
        tools = [{"type": "function", "function": function}]
        return render([turn("user", text)], True, tools=tools)

    for role in roles:
        with suppress(InputError):
            first, second = (begun_by(role, text) for text in TEXTS)
            yield first[: shared_length(first, second)]


def _endings(render: Render, source: object, usual: Ids, role_header: Ids) -> Iterator[Ids]:
    def ending(switch: Switch) -> Ids:
        """Empty if the switch is refused, changes nothing or opens no answer."""
        system = [turn("system", switch.system)] if switch.system else []
        chats = [[*system, turn("user", switch.words + text)] for text in TEXTS]
        with suppress(InputError):
            first = render(chats[0], True, **switch.fields)
            if not _ends_with(first, usual):
                after = shared_end(first, render(chats[1], True, **switch.fields))
                if not role_header:
                    return after if after[:1] == usual[:1] else ()
                # From the role's header on, because a tool's turn may close unlike a user's.
                if end := _last_end(after, role_header):
                    return after[end - len(role_header) :]
        return ()

    def is_echoed(option: str) -> bool:
        """An option whose own text ends up there is the client's prefill by another name."""
        return len({ending(Switch.option(option, text)) for text in TEXTS}) > 1

    return filter(None, map(ending, switches_of(source, skips_option=is_echoed)))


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


def _last_end(ids: Sequence[int], part: Ids) -> int | None:
    if not part:
        return len(ids)
    for end in range(len(ids), len(part) - 1, -1):
        if ids[end - 1] == part[-1] and tuple(ids[end - len(part) : end]) == part:
            return end
    return None


def _ends_with(ids: Sequence[int], part: Ids) -> bool:
    return not part or tuple(ids[-len(part) :]) == part
