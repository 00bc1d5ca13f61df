"""The words that a request can put into its answer through a grammar, which no prompt shows."""

import json
import re
from collections.abc import Iterator
from typing import Any

# Under these, a string names or describes something, and no grammar writes it out.
_NOTES = {"type", "format", "style", "title", "description", "$comment", "$ref", "$id", "$schema"}
# Under these, everything is written out, whatever its keys.
_LITERALS = {"const", "enum"}
# Those of JSON Schema, and then of structural tags. Any other key may be written out.
_KEYWORDS = re.compile(
    r"(additional|pattern|unevaluated|prefix|unique|min|max)(Properties|Items|Length)|propertyNames"
    r"|properties|items|required|pattern|default|examples|\$defs|definitions|(any|all|one)Of"
    r"|(exclusiveM|m)(in|ax)imum|multipleOf"
    r"|structures|triggers|tags|elements|begin|content|end|value|(json_)?schema"
    r"|at_least_one|stop_after_first|excludes"
)
_WORD_BREAK = re.compile(r"_|(?<=[a-z])(?=[A-Z])")


def grammar_text(options: Any) -> str:
    """From vLLM's structured outputs, which every route's formats and forced tools become."""
    if options is None:
        return ""
    values = [_parsed(options.json), _parsed(options.structural_tag), options.choice]
    values += [options.regex, options.grammar, options.whitespace_pattern]
    texts = (_WORD_BREAK.sub(" ", text).strip() for text in _written(values, is_literal=False))
    return ", ".join(dict.fromkeys(filter(None, texts)))


def _parsed(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _written(value: object, is_literal: bool) -> Iterator[str]:
    """Objects are entered under any key, since a $ref can make a schema of any."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _written(item, is_literal)
    elif isinstance(value, dict):
        for key, item in value.items():
            if is_literal or not (key in _NOTES or key in _LITERALS or _KEYWORDS.fullmatch(key)):
                yield key
            if is_literal or key not in _NOTES or not isinstance(item, str):
                yield from _written(item, is_literal or key in _LITERALS)
