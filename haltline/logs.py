"""Haltline's own log lines, beside vLLM's."""

import logging


def configure_logging() -> None:
    logger = logging.getLogger("haltline")
    if not logger.handlers:
        handler = logging.StreamHandler()
        layout = "%(levelname)s %(asctime)s [haltline] %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
