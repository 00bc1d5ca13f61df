"""Haltline's own log lines, and what it trims from vLLM's."""

import logging
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

# Of one value in a log line. Many are a client's: a model's name, a path, an error that quotes it.
MAX_CHARACTERS = 2000
_MAX_TRACEBACK_CHARACTERS = 20_000
_ROUTE_LISTING = ("Available routes are", "Route: ")


def configure_logging() -> None:
    logger = logging.getLogger("haltline")
    if not logger.handlers:
        handler = logging.StreamHandler()
        layout = "%(levelname)s %(asctime)s [haltline] %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        # Unlike a handler's filter, these outlast vLLM's and uvicorn's own logging set-up.
        logging.setLogRecordFactory(partial(_bounded_record, logging.getLogRecordFactory()))
        logging.getLogger("vllm.entrypoints.launchers.launcher").addFilter(_is_news)


def quieten_vllm() -> None:
    """For a command that prints a result. It must come before vLLM is imported."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    if os.environ["VLLM_LOGGING_LEVEL"] == "ERROR":
        # A stopped engine's semaphore would be reported after the result.
        os.environ.setdefault("PYTHONWARNINGS", "ignore:::multiprocessing.resource_tracker")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _is_news(record: logging.LogRecord) -> bool:
    debugging = logging.getLogger(record.name).isEnabledFor(logging.DEBUG)
    return debugging or not str(record.msg).startswith(_ROUTE_LISTING)


def _bounded_record(
    make: Callable[..., logging.LogRecord], *args: Any, **kwargs: Any
) -> logging.LogRecord:
    record = make(*args, **kwargs)
    if record.levelno == logging.DEBUG:
        return record
    # A value that cannot be printed is for the handler to report, and must not reach the caller.
    with suppress(Exception):
        if record.args and isinstance(record.args, tuple):
            # uvicorn's formatter needs the values apart.
            record.args = tuple(_bounded(value) for value in record.args)
        elif len(message := record.getMessage()) > MAX_CHARACTERS:
            record.msg, record.args = _bounded(message), ()
        if record.exc_info:
            parts = traceback.format_exception(*record.exc_info)
            text = "".join(_bounded(part) for part in parts).rstrip()
            record.exc_text = _bounded(text, _MAX_TRACEBACK_CHARACTERS)
    return record


def _bounded(value: Any, limit: int = MAX_CHARACTERS) -> Any:
    text = str(value)
    if len(text) <= limit:
        return value
    return f"{text[: limit // 2]}[{len(text) - limit:,} characters cut]{text[-limit // 2 :]}"


def printable(text: str) -> str:
    """Names and ids come from users, and must not drive the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
