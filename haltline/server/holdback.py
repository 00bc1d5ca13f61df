"""Keep each choice's output until its session has released it."""

import copy
import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from haltline.monitor.session import Outcome, Release


class HoldBack:
    """Takes vLLM's RequestOutputs and gives back those that may go out, in each choice's order.

    A halt drops what is held of its choice, and leaves one blank piece to end it.
    """

    def __init__(self, streaming: bool) -> None:
        self._streaming = streaming
        # Each output beside the position that must be released first. A whole reply's choices
        # come together, and share one queue.
        self._held: dict[int, deque[tuple[float, Any]]] = {}
        self.tokens: Counter[int] = Counter()
        self._ended = False

    @property
    def is_empty(self) -> bool:
        return not self._held

    def add(self, output: Any) -> None:
        self._ended = output.finished
        for piece in output.outputs:
            before = self.tokens[piece.index] if self._streaming else 0
            end = self.tokens[piece.index] = before + len(piece.token_ids)
            if self._streaming:
                alone = output if len(output.outputs) == 1 else _with_pieces(output, [piece])
                needed = math.inf if piece.finished() else end
                self._held.setdefault(piece.index, deque()).append((needed, alone))
        if not self._streaming:
            self._held.setdefault(0, deque()).append((math.inf, output))

    def release(self, outcome_of: Callable[[int], Outcome]) -> list[Any]:
        released = []
        for key, queue in list(self._held.items()):
            while queue:
                needed, output = queue[0]
                outcomes = [outcome_of(piece.index) for piece in output.outputs]
                if any(isinstance(each, Release) and each.upto < needed for each in outcomes):
                    break
                queue.popleft()
                if all(isinstance(each, Release) for each in outcomes):
                    released.append(output)
                elif pieces := [
                    piece if isinstance(outcome, Release) else _blank(piece)
                    for piece, outcome in zip(output.outputs, outcomes, strict=True)
                    if isinstance(outcome, Release) or piece.finished()
                ]:
                    released.append(_with_pieces(output, pieces))
            else:
                del self._held[key]
        # One choice may be released after another has ended the request.
        for output in released:
            output.finished = self._ended and not self._held and output is released[-1]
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
