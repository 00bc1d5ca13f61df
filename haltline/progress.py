"""Progress for long jobs: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_EVERY_SECONDS = 30


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each unit of work."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console) as bar:
        task = bar.add_task(label, total=total, completed=done)
        logged = began = time.monotonic()

        def advance() -> None:
            nonlocal logged
            bar.advance(task)
            if not console.is_terminal and time.monotonic() - logged > _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                now = bar.tasks[0].completed
                minutes = (logged - began) / (now - done) * (total - now) / 60
                console.print(f"{label}: {now:.0f} of {total}, about {minutes:.0f} min left")

        yield advance
