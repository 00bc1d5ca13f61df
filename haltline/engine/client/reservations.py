"""Take a request's places in the engine's queue before its reply begins.

vLLM counts a request only once the engine has it, which for a stream is after the 200 has gone
out. So a burst passes its first check and fails its second.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from haltline.engine.patching import Wrapper, wraps


class QueueFullError(Exception):
    pass


@dataclass
class _Reservation:
    places: int


_current: ContextVar[_Reservation | None] = ContextVar("haltline_reservation", default=None)


class Reservations:
    def __init__(self, engine: Any) -> None:
        self.capacity: int | None = engine.vllm_config.scheduler_config.max_num_queued_reqs
        self._engine = engine
        # Promised to requests that the engine does not have yet.
        self._promised = 0
        # With several API processes, each one's count is here for the others to add up.
        self._shared = engine.admission_stats
        wraps(engine, "check_admission")(self._check_admission)
        wraps(engine.output_processor, "add_request")(self._add_request)
        if self._shared is not None:
            wraps(self._shared, "set_num_requests")(lambda share, n: share(n + self._promised))

    @contextmanager
    def reserve(self, places: int) -> Iterator[None]:
        """Raises QueueFullError. Inside, the engine turns nothing away."""
        from vllm.exceptions import GracefulHTTPError

        reservation = _Reservation(places)
        with ExitStack() as undo:
            # Promised first and checked second, so that two processes cannot take the same place.
            self._promise(places)
            undo.callback(self._give_up, reservation)
            try:
                self._engine.check_admission(0)
            except GracefulHTTPError as error:
                raise QueueFullError(str(error)) from error
            undo.callback(_current.reset, _current.set(reservation))
            yield

    def _check_admission(
        self, original: Wrapper, n: int = 1, request_id: str | None = None
    ) -> None:
        if _current.get() is None:
            original(n + (self._promised if self._shared is None else 0), request_id)

    def _add_request(self, original: Wrapper, *args: Any, **kwargs: Any) -> None:
        # vLLM counts the request from here on, and shares the new count in one write.
        if (reservation := _current.get()) and reservation.places:
            reservation.places -= 1
            self._promised -= 1
        original(*args, **kwargs)

    def _give_up(self, reservation: _Reservation) -> None:
        self._promise(-reservation.places)
        reservation.places = 0

    def _promise(self, places: int) -> None:
        self._promised += places
        if self._shared is not None:
            self._shared.set_num_requests(self._engine.get_num_unfinished_requests())
