"""Keep each choice's output until its verdict is certain."""

import copy
from collections.abc import Callable
from typing import Any, Literal

Fate = Literal["hold", "send", "block"]
# Given a choice's index, and whether this piece is its last.
FateOf = Callable[[int, bool], Fate]


class HoldBack:
    """Takes vLLM's RequestOutputs and gives back those that may go out, in each choice's order."""

    def __init__(self, streaming: bool) -> None:
        self._streaming = streaming
        self._held: list[Any] = []
        self._ended = False

    @property
    def is_empty(self) -> bool:
        return not self._held

    def add(self, output: Any) -> None:
        self._ended = output.finished
        if self._streaming and len(output.outputs) > 1:
            self._held += [_with_pieces(output, [piece]) for piece in output.outputs]
        else:
            self._held.append(output)

    def release(self, fate_of: FateOf) -> list[Any]:
        released, kept = [], []
        for output in self._held:
            fates = [fate_of(piece.index, piece.finished()) for piece in output.outputs]
            if "hold" in fates:
                kept.append(output)
            elif "block" not in fates:
                released.append(output)
            elif pieces := [
                _blank(piece) if fate == "block" else piece
                for piece, fate in zip(output.outputs, fates, strict=True)
                if fate == "send" or piece.finished()
            ]:
                released.append(_with_pieces(output, pieces))
        self._held = kept
        # One choice may be released after another has ended the request.
        for output in released:
            output.finished = self._ended and not kept and output is released[-1]
        return released


def _with_pieces(output: Any, pieces: list[Any]) -> Any:
    output = copy.copy(output)
    output.outputs = pieces
    return output


def _blank(piece: Any) -> Any:
    """Built afresh, so that a field that vLLM adds later cannot carry anything out."""
    return type(piece)(
        index=piece.index,
        text="",
        token_ids=[],
        cumulative_logprob=None,
        logprobs=None if piece.logprobs is None else [],
        finish_reason="content_filter",
    )
