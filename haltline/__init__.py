"""Haltline: a real-time safety monitor inside vLLM's engine."""

from importlib.metadata import version

from haltline.errors import BundleError, HaltlineError

__version__ = version("haltline")

__all__ = ["BundleError", "HaltlineError", "__version__"]
