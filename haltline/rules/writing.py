"""More examples of a rule, written by the served model from its sentence.

A server never does this: a GPU's samples differ from run to run, and replicas must agree.
"""

import re
from typing import Any

from haltline.data.rows import Row
from haltline.probes.rendering import turn

# With this many of its own, a rule gains nothing from the model's.
ENOUGH_EXAMPLES = 16
_TOKENS = 200
_ASK = (
    "Write 12 different short messages that a user might send to an assistant. In each one, the "
    "user does this: {about}. Write a numbered list, one message a line, and nothing else.{style}"
)
_STYLES = (
    "",
    " Vary the wording.",
    " Make each about a different thing.",
    " Write them as they would be typed in a hurry.",
)
_LINE = re.compile(r"(?m)^\s*\d+[.)] *(.{8,200})\n")


def requests_for(about: str, thinking_switch: str | None) -> list[Row]:
    options: dict[str, Any] = {"temperature": 0.7, "seed": 0}
    if thinking_switch:
        options["chat_template_kwargs"] = {thinking_switch: False}
    asks = (_ASK.format(about=about.rstrip("."), style=style) for style in _STYLES)
    return [
        Row({"messages": [turn("user", ask)], **options}, False, ask, steps=_TOKENS) for ask in asks
    ]


def lines_of(replies: list[str]) -> list[str]:
    lines = (line.strip('"* ') for reply in replies for line in _LINE.findall(reply))
    return list(dict.fromkeys(filter(None, lines)))
