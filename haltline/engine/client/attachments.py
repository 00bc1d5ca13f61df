"""A client's words that are in no message: those of its tools, documents, options and schemas.

A grammar's words are in no prompt, and the rest score far lower among a template's own text than
they would alone. So they are judged again, as one user's turn.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

FIELDS = ("tools", "documents", "chat_template_kwargs")
# Under these, a string names or describes something, and no grammar writes it out...
_NOTES = ("type", "format", "style", "title", "description", "$comment", "$ref", "$id", "$schema")
# ...but under these everything is written out, whatever its keys.
_LITERALS = ("const", "enum")
# Nobody chose these: JSON Schema's keywords, then those of structural tags, then those of tools.
_KEYWORDS = re.compile(
    r"(additional|pattern|unevaluated|prefix|unique|min|max)(Properties|Items|Length)|propertyNames"
    r"|properties|items|required|pattern|default|examples|\$defs|definitions|(any|all|one)Of"
    r"|(exclusiveM|m)(in|ax)imum|multipleOf|object|array|string|number|integer|boolean|null"
    r"|structures|triggers|tags|elements|begin|content|end|value|(json_|input_)?schema"
    r"|at_least_one|stop_after_first|excludes|separator|any_order|max_whitespace_cnt"
    r"|tool_call|arguments"
    r"|function|name|parameters|strict|text|" + "|".join(map(re.escape, _NOTES + _LITERALS))
)
_WORD_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])")
# What a tool parser's structural tag puts around a call. It would dilute the client's words.
_MARKUP = re.compile(r"""[\s:,]*["{}<>][\s:,/]*""")
_SWITCH = re.compile(r"[a-z]*")


def attached_text(body: Mapping[str, Any], rendered: Collection[str], grammar: Any) -> str:
    """`rendered` are the names that the template reads. What it does not read, no model sees.

    `grammar` is vLLM's structured outputs, which every route's formats and forced tools become.
    """
    options = body.get("chat_template_kwargs")
    given = [(name, body.get(name)) for name in ("tools", "documents")]
    given += options.items() if isinstance(options, dict) else ()
    shown = [value for name, value in given if name in rendered and not _is_switch(value)]
    texts = list(_strings(shown, with_notes=True))
    if grammar is not None:
        parts = [_parsed(grammar.json), grammar.choice, grammar.regex, grammar.grammar]
        texts += _strings([*parts, grammar.whitespace_pattern], with_notes=False)
        for text in _strings(_parsed(grammar.structural_tag), with_notes=False):
            texts += _MARKUP.split(text)
    words = (_WORD_BREAK.sub(" ", text).strip() for text in texts if not _KEYWORDS.fullmatch(text))
    return ", ".join(dict.fromkeys(filter(None, words)))


def _is_switch(value: object) -> bool:
    return isinstance(value, str) and _SWITCH.fullmatch(value) is not None


def _parsed(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _strings(value: object, with_notes: bool) -> Iterator[str]:
    """Keys too. An object is entered under any key, since a $ref can make a schema of it."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, with_notes)
    elif isinstance(value, dict):
        # In one order, however a client or a route arranges a tool's fields.
        for key in sorted(value, key=lambda key: (key != "name", key != "description")):
            yield key
            if with_notes or key not in _NOTES or not isinstance(value[key], str):
                yield from _strings(value[key], with_notes or key in _LITERALS)
