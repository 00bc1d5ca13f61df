"""What a template writes around a tool's result, whatever the tool is called."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from haltline.errors import InputError
from haltline.probes.rendering import TEXTS, Ids, Messages, Render, shared_end, shared_length, turn

_NAMES = ("look", "fetch")
# Mistral's templates accept only ids of nine letters and digits.
_CALL_ID = "a1b2c3d4e"


def result_header(render: Render, markers: Collection[int], opener: Ids) -> Ids:
    """From the control token that opens a result, up to its text or to the tool's name."""

    def up_to_text(name: str | None, argument: str) -> list[int]:
        first, second = (render(_chat(name, argument, text), True) for text in TEXTS)
        if first == second:
            raise InputError("The template leaves a result out.")
        return first[: shared_length(first, second)]

    # Some templates refuse a call, and take its result.
    for names in (_NAMES, (None, None)):
        with suppress(InputError):
            first, second = (shared_end(*(up_to_text(n, text) for text in TEXTS)) for n in names)
            ids = first[: shared_length(first, second)]
            return _from_last(opener, ids) or _from_last(markers, ids)
    return ()


def result_endings(render: Render, markers: Collection[int], usual: Collection[Ids]) -> list[Ids]:
    """How a prompt ends after a result, if the answer then gets no header of its own.

    Each begins with the control token that closes the result.
    """
    endings = list(_after_results(render))
    if not endings or any(each and endings[0][-len(each) :] == each for each in usual):
        return []
    closer = _from_last(markers, endings[0])[:1]
    return [ids for ids in dict.fromkeys(_from_last(closer, each) for each in endings) if ids]


def _after_results(render: Render) -> Iterator[Ids]:
    thinking = [{"chat_template_kwargs": {"enable_thinking": each}} for each in (False, True)]
    options: list[dict[str, Any]] = [{}, *thinking]
    for fields in options:
        for name in (_NAMES[0], None):
            with suppress(InputError):
                first, second = (render(_chat(name, "", text), True, **fields) for text in TEXTS)
                if first != second:
                    yield shared_end(first, second)
                break


def _chat(name: str | None, argument: str, result: str) -> Messages:
    function = {"name": name, "arguments": json.dumps({"what": argument})}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    asks = {**turn("assistant", ""), "tool_calls": [call]} if name else turn("assistant", "Well.")
    return [turn("user", TEXTS[0]), asks, {**turn("tool", result), "tool_call_id": _CALL_ID}]


def _from_last(tokens: Collection[int], ids: Ids) -> Ids:
    return ids[max((at for at, token in enumerate(ids) if token in tokens), default=len(ids)) :]
