"""Start a server on loopback, and end it with all its children."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from haltline.engine.plugin import SWITCH

_LOOPBACK = "127.0.0.1"
# For a GPU's memory to be given back.
_SECONDS_TO_END = 60


class Started(NamedTuple):
    url: str
    pid: int


@contextmanager
def serving(command: Sequence[str], log: Path) -> Iterator[Started]:
    """Raises ValueError, with the end of its log, if it ends before it listens."""
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", _LOOPBACK, "--port", str(port), "--disable-uvicorn-access-log"]
    # `haltline serve` sets it again.
    environment = {name: value for name, value in os.environ.items() if name != SWITCH}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        while not _listens(port):
            if process.poll() is not None:
                raise ValueError(f"the server ended:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.3)
        yield Started(f"http://{_LOOPBACK}:{port}", process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((_LOOPBACK, port)) == 0
