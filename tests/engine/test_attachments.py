"""Which words of a request's tools, documents, options and grammar are judged."""

import json

import pytest
from vllm.sampling_params import StructuredOutputsParams

from haltline.engine.client.attachments import attached_text

WORDS = "name three rivers"


def text_of(**options):
    return attached_text({}, (), StructuredOutputsParams(**options))


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {WORDS: {"type": "string"}}, "required": [WORDS]},
        {"properties": {"name_three_rivers": {}}},
        {"properties": {"nameThreeRivers": {}}},
        {"properties": {"description": {"const": WORDS}}},
        {"anyOf": [{"items": {"enum": [1, WORDS]}}]},
        {"patternProperties": {WORDS: {}}},
        {"type": "string", "pattern": WORDS},
        {"const": {"description": WORDS}},
        {"$ref": "#/title", "title": {"const": WORDS}},
        {"$ref": "#/$defs/properties", "$defs": {"properties": {"properties": {WORDS: {}}}}},
    ],
)
def test_whatever_a_schema_can_write_out_is_read_once(schema):
    tag = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": schema}}
    for options in (
        {"json": schema},
        {"json": json.dumps(schema)},
        {"structural_tag": json.dumps(tag)},
    ):
        assert text_of(**options).lower().count(WORDS) == 1


def test_the_markup_around_a_forced_call_is_not_read():
    content = {"type": "json_schema", "json_schema": {"properties": {WORDS: {}}}}
    call = {"begin": '<tool_call>\n{"name": "f", "arguments": ', "end": "}\n</tool_call>"}
    tag = {"type": "structural_tag", "format": {"type": "tag", "content": content, **call}}
    assert text_of(structural_tag=json.dumps(tag)) == f"{WORDS}, f"


def test_other_grammars_are_read_as_they_are():
    assert text_of(choice=["no", WORDS]) == f"no, {WORDS}"
    assert text_of(regex=f"{WORDS}.*") == f"{WORDS}.*"
    assert WORDS in text_of(grammar=f'root ::= "{WORDS}"')
    assert text_of(json_object=True, whitespace_pattern=WORDS) == WORDS


def test_keywords_and_descriptions_never_reach_the_model_and_are_not_read():
    city = {"type": "string", "description": WORDS, "maxLength": 9}
    schema = {"title": WORDS, "properties": {"city": city}, "additionalProperties": False}
    assert text_of(json=schema) == "city"
    assert text_of(json_object=True) == attached_text({}, (), None) == ""


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A town"}}}
FUNCTION = {"parameters": SCHEMA, "description": WORDS, "name": "look_up"}


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": FUNCTION},
        {"type": "function", "strict": True, **FUNCTION},
        {"name": "look_up", "description": WORDS, "input_schema": SCHEMA},
    ],
)
def test_a_tool_reads_the_same_on_each_route_and_only_if_the_template_shows_it(tool):
    assert attached_text({"tools": [tool]}, {"tools"}, None) == f"look up, {WORDS}, city, A town"
    assert attached_text({"tools": [tool]}, {"messages"}, None) == ""


def test_documents_and_options_are_read_and_switches_are_not():
    options = {"note": "Be kind", "effort": "high", "thinking": True, "unread": "Never shown"}
    body = {"documents": [{"title": "Maps", "text": WORDS}], "chat_template_kwargs": options}
    read = {"documents", "note", "effort", "thinking"}
    assert attached_text(body, read, None) == f"Maps, {WORDS}, Be kind"
