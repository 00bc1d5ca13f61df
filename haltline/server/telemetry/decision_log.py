"""The decision log: JSON Lines, appended off the event loop by every API process."""

import fcntl
import logging
import os
import queue
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any

from haltline.errors import InputError
from haltline.monitor.decision import Decision
from haltline.monitor.log_format import LoggedRequest, LogLine
from haltline.server.telemetry.request_text import request_text, user_of

logger = logging.getLogger(__name__)

QUEUE_RECORDS = 10_000
# A waiting record then keeps its whole request in memory.
QUEUE_RECORDS_WITH_TEXT = 1000
CLOSE_SECONDS = 5.0
LINE_BYTES = 1 << 18

_Entry = tuple[Decision, datetime, dict[str, Any] | None, str | None]


class DecisionLog:
    def __init__(
        self, path: Path, with_text: bool, on_dropped: Callable[[int], None], text_bytes: int = 0
    ) -> None:
        """A line keeps its text up to LINE_BYTES, or up to `text_bytes` if that is more."""
        try:
            _open(path).close()
        except OSError as error:
            raise InputError(
                f"Cannot write the decision log {path}: {error.strerror}. Give --decision-log a "
                "file in a folder that the server can write to."
            ) from error
        self._path = path
        self._with_text = with_text
        self._line_bytes = max(text_bytes, LINE_BYTES)
        self._on_dropped = on_dropped
        self._limit = QUEUE_RECORDS_WITH_TEXT if with_text else QUEUE_RECORDS
        self._queue: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self._closed = False
        self._writer = threading.Thread(target=self._drain, name="haltline-log", daemon=True)
        self._writer.start()

    def write(self, decision: Decision, body: dict[str, Any]) -> None:
        """Never blocks and never raises: a record that cannot be kept is counted as dropped."""
        if self._closed or self._queue.qsize() >= self._limit:
            self._on_dropped(1)
        elif self._with_text:
            self._queue.put((decision, datetime.now(UTC), body, user_of(body)))
        else:
            self._queue.put(
                (replace(decision, source=None), datetime.now(UTC), None, user_of(body))
            )

    def close(self) -> None:
        """Write what is waiting, but do not hang on a disk that has stopped answering."""
        if self._closed:
            return
        self._closed = True
        self._queue.put(None)
        self._writer.join(CLOSE_SECONDS)
        if self._writer.is_alive():
            # The end marker stands in for the record that the writer is stuck on.
            self._on_dropped(self._queue.qsize())

    def _drain(self) -> None:
        failing = False
        while (entry := self._queue.get()) is not None:
            try:
                _append(self._path, self._line(*entry))
                failing = False
            except Exception as error:
                self._on_dropped(1)
                if not failing:
                    # Any other message might quote the client's text.
                    cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                    logger.error("Dropping records of the decision log %s: %s.", self._path, cause)
                failing = True

    def _line(
        self, decision: Decision, time: datetime, body: dict[str, Any] | None, user: str | None
    ) -> bytes:
        if body:
            line = LogLine.of(decision, time, request_text(body, decision.choice), user).encode()
            # The context does not bound a field that the chat template ignores.
            if len(line) <= self._line_bytes:
                return line
            logger.warning(
                "Logged request %r without its text, which is over %d bytes.",
                decision.request_id,
                self._line_bytes,
            )
        return LogLine.of(decision, time, LoggedRequest(), user).encode()


def _open(path: Path) -> FileIO:
    return FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))


def _append(path: Path, line: bytes) -> None:
    """All of the line or none. Opening the file each time follows it through a rotation."""
    with _open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            # A process was killed in the middle of its line.
            line = b"\n" + line
        written = 0
        try:
            while written < len(line):
                written += os.write(file.fileno(), line[written:])
        except OSError:
            if written:
                file.truncate(max(0, os.fstat(file.fileno()).st_size - written))
            raise
