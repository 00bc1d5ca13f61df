"""A worker in which the plugin attaches to nothing, as after a change inside vLLM."""

from haltline.engine import hooks

hooks.tap_runner = lambda *_: None


class Worker:
    pass
