"""The ways in which a request might change how a chat template opens the answer."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jinja2 import Environment, TemplateError, meta, nodes

# For tokenizers that render in Python, and so have no source to read.
_USUAL_OPTIONS = {"enable_thinking", "thinking"}
_NOT_OPTIONS = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# transformers' own tag, which only marks the text inside it.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


@dataclass(frozen=True)
class Switch:
    """What a request of one user turn adds: fields, a system prompt, or words in that turn."""

    fields: dict[str, Any] = field(default_factory=dict)
    system: str = ""
    words: str = ""

    @classmethod
    def option(cls, name: str, value: object) -> "Switch":
        return cls({"chat_template_kwargs": {name: value}})


def switches_of(source: object, skips_option: Callable[[str], bool]) -> Iterator[Switch]:
    """From the options that a template reads, what it compares them with, and what it seeks."""
    options, values, commands = set(_USUAL_OPTIONS), [True, False], set()
    for tree in _trees(source):
        for test in tree.find_all(nodes.Compare):
            values += [c.value for side in test.ops for c in side.find_all(nodes.Const)]
            if isinstance(test.expr, nodes.Const):
                commands.add(str(test.expr.value))
        # Last, because it folds the tree's constants.
        options |= meta.find_undeclared_variables(tree) - _NOT_OPTIONS
    yield from (Switch({"reasoning_effort": effort}) for effort in _EFFORTS)
    for name in sorted(options):
        if not skips_option(name):
            yield from (Switch.option(name, value) for value in dict.fromkeys(values))
    for command in sorted(commands):
        yield from (Switch(system=command), Switch(words=f"{command} "))


def variables_of(source: object) -> frozenset[str]:
    """What a template reads of a request. A tokenizer that renders in Python reads its tools."""
    names = [name for tree in _trees(source) for name in meta.find_undeclared_variables(tree)]
    return frozenset(names or ["tools"])


def _trees(source: object) -> Iterator[nodes.Template]:
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    # A tokenizer may hold several templates by name, and one that is not in use may be broken.
    for text in source.values() if isinstance(source, dict) else [source]:
        if isinstance(text, str):
            with suppress(TemplateError):
                yield environment.parse(_GENERATION_TAG.sub("", text))
