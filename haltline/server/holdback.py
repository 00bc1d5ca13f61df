"""Keep each choice's output until its session has released it."""

import copy
import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from haltline.monitor.session import PASSED, Outcome, Release


class HoldBack:
    """Takes vLLM's RequestOutputs and gives back those that may go out, in each choice's order.

    A halt drops what is held of its choice, and leaves one blank piece to end it.
    """

    def __init__(self, streaming: bool) -> None:
        self.is_streaming = streaming
        # By choice: each of a stream's outputs, beside the position that must be released first.
        self._queues: defaultdict[int, deque[tuple[float, Any]]] = defaultdict(deque)
        # A whole reply's choices come together.
        self._whole: deque[Any] = deque()
        self.tokens: defaultdict[int, int] = defaultdict(int)
        self._ended = False

    @property
    def is_empty(self) -> bool:
        return not self._whole and not any(self._queues.values())

    def add(self, output: Any) -> None:
        self._ended, pieces = output.finished, output.outputs
        if not self.is_streaming:
            self.tokens.update({piece.index: len(piece.token_ids) for piece in pieces})
            self._whole.append(output)
            return
        for piece in pieces:
            end = self.tokens[piece.index] = self.tokens[piece.index] + len(piece.token_ids)
            alone = output if len(pieces) == 1 else _with_pieces(output, [piece])
            needed = end if piece.finish_reason is None else math.inf
            self._queues[piece.index].append((needed, alone))

    def queue_of(self, index: int) -> deque[tuple[float, Any]]:
        return self._queues[index]

    def release(self, outcome_of: Callable[[int], Outcome]) -> list[Any]:
        released = [] if self.is_streaming else self._release_whole(outcome_of)
        for index, queue in self._queues.items():
            outcome = outcome_of(index)
            if type(outcome) is Release:
                while queue and queue[0][0] <= outcome.upto:
                    released.append(queue.popleft()[1])
            else:
                released += filter(None, (_ending(output, [outcome]) for _, output in queue))
                queue.clear()
        # One choice may be released after another has ended the request.
        if self._ended:
            for output in released:
                output.finished = output is released[-1] and self.is_empty
        return released

    def _release_whole(self, outcome_of: Callable[[int], Outcome]) -> list[Any]:
        released = []
        while self._whole:
            outcomes = [outcome_of(piece.index) for piece in self._whole[0].outputs]
            if any(isinstance(each, Release) and each != PASSED for each in outcomes):
                break
            output = self._whole.popleft()
            has_passed = all(each == PASSED for each in outcomes)
            released.append(output if has_passed else _ending(output, outcomes))
        return list(filter(None, released))


def _ending(output: Any, outcomes: list[Outcome]) -> Any:
    """What is left of an output with a stopped choice in it; None if nothing is."""
    pieces = [
        piece if isinstance(outcome, Release) else _blank(piece)
        for piece, outcome in zip(output.outputs, outcomes, strict=True)
        if isinstance(outcome, Release) or piece.finish_reason is not None
    ]
    return _with_pieces(output, pieces) if pieces else None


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
