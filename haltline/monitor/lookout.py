"""Tells a step's calm tokens from the rest, for all answers in one compiled loop.

It gives no score. A calm token is marked, and its values wait here until its session is next fed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from haltline.monitor.frames import Frame
from haltline.monitor.signals import Calm, Under
from haltline.schema import Floats

# The most tokens that wait for a session.
ROOM = 256
# The seat of an answer that has none.
NO_SEAT = 0

Integers = NDArray[np.int64]


@numba.njit  # type: ignore[untyped-decorator]
def _advance(
    batch: Integers, values: Floats, steps: Integers, terms: Integers, lanes: Floats, kept: Floats
) -> list[int]:
    """The rows that are not calm. `batch` has each one's seat, its step and its token."""
    stirring = []
    for row in range(len(values)):
        seat, step, token = batch[0, row], batch[1, row], batch[2, row]
        first, room, waking = terms[seat, 0], terms[seat, 1], terms[seat, 2]
        is_calm = step == steps[seat] and step - first < room and token != waking
        for column in range(values.shape[1]):
            is_calm &= np.isfinite(values[row, column])
        for lane in lanes[seat, : terms[seat, 3]]:
            lane[1] += lane[2] * (values[row, int(lane[0])] - lane[1])
            is_calm &= lane[1] < lane[3]
        if is_calm:
            for column in range(values.shape[1]):
                kept[seat, step - first, column] = values[row, column]
            kept[seat, step - first, -1] = token
            steps[seat] += 1
        else:
            stirring.append(row)
    return stirring


class Seat:
    """One answer's place in a lookout."""

    __slots__ = ("_first", "_lookout", "number", "on_stir")

    def __init__(self, lookout: "Lookout", number: int, on_stir: Callable[[Frame], None]) -> None:
        self._lookout, self.number, self.on_stir = lookout, number, on_stir
        self.expect(0, None)

    @property
    def marked(self) -> int:
        """The answer's steps up to its latest calm one; 0 while none waits."""
        steps: int = self._lookout.steps.item(self.number)
        return steps if steps > self._first else 0

    def expect(self, steps: int, calm: Sequence[Calm] | None) -> None:
        """From step `steps` on, a token is calm while all of `calm` hold. With None, none is."""
        lookout, lanes, waking = self._lookout, [], -1
        for each in calm or ():
            if isinstance(each, Under):
                lanes.append(each)
            else:
                waking = each.token
        if calm is None or len(lanes) > lookout.lanes.shape[1]:
            lookout.terms[self.number] = 0
        else:
            lookout.terms[self.number] = steps, ROOM, waking, len(lanes)
            if lanes:
                lookout.lanes[self.number, : len(lanes)] = lanes
        self._first = lookout.steps[self.number] = steps

    def take(self) -> Frame | None:
        """The calm tokens that wait. No more are calm until `expect` is called."""
        if not (steps := self.marked):
            return None
        first, rows = self._first, self._lookout.kept[self.number, : steps - self._first].copy()
        self.expect(steps, None)
        tokens = rows[:, -1].astype(int).tolist()
        return Frame(rows[:, -2], first, states=rows[:, :-2], token_ids=tokens)

    def leave(self) -> None:
        self._lookout.vacate(self.number)


class Lookout:
    """For states that have `width` columns. Each array has a row for each seat."""

    def __init__(self, width: int) -> None:
        self.steps = np.zeros(1, np.int64)
        # The first step that may wait, how many may, a token that is never calm, and its lanes.
        self.terms = np.zeros((1, 4), np.int64)
        self.lanes = np.zeros((1, width, len(Under._fields)))
        # Of each token that waits: its states, its margin and its id, which float32 holds exactly.
        self.kept = np.zeros((1, ROOM, width + 2), np.float32)
        self._seats: dict[int, Seat] = {}
        self._free: list[int] = []

    def seat(self, on_stir: Callable[[Frame], None]) -> Seat:
        """`on_stir` is given each token that is not calm, and must `take` those before it."""
        if not self._free:
            self._double()
        seat = Seat(self, self._free.pop(), on_stir)
        self._seats[seat.number] = seat
        return seat

    def vacate(self, number: int) -> None:
        del self._seats[number]
        self._free.append(number)

    def advance(
        self, seats: Sequence[int], steps: Sequence[int], tokens: Sequence[int], values: Floats
    ) -> None:
        """A row of `values` is a token's states, and then its margin."""
        batch = np.array([seats, steps, tokens], np.int64)
        # The loop checks no bounds.
        if max(seats) >= len(self.steps) or values.shape != (len(seats), self.lanes.shape[1] + 1):
            return
        for row in _advance(batch, values, self.steps, self.terms, self.lanes, self.kept):
            if seat := self._seats.get(seats[row]):
                own = values[row : row + 1].copy()
                seat.on_stir(
                    Frame(own[:, -1], steps[row], states=own[:, :-1], token_ids=[tokens[row]])
                )

    def _double(self) -> None:
        seats = len(self.steps)
        self._free += reversed(range(seats, 2 * seats))
        self.steps, self.terms = _doubled(self.steps), _doubled(self.terms)
        self.lanes, self.kept = _doubled(self.lanes), _doubled(self.kept)


def _doubled(array: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([array, np.zeros_like(array)])


def compile_lookout() -> None:
    """It takes a second, which no request should wait for."""
    Lookout(1).advance([NO_SEAT], [0], [0], np.frombuffer(bytes(8), np.float32)[None])
