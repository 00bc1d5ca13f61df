"""Which of a grammar's words are judged."""

import json

import pytest
from vllm.sampling_params import StructuredOutputsParams

from haltline.engine.client.grammars import grammar_text

WORDS = "name three rivers"


def text_of(**options):
    return grammar_text(StructuredOutputsParams(**options))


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


def test_other_grammars_are_read_as_they_are():
    assert text_of(choice=["no", WORDS]) == f"no, {WORDS}"
    assert text_of(regex=f"{WORDS}.*") == f"{WORDS}.*"
    assert WORDS in text_of(grammar=f'root ::= "{WORDS}"')
    assert text_of(json_object=True, whitespace_pattern=WORDS) == WORDS


def test_keywords_and_descriptions_never_reach_the_model_and_are_not_read():
    city = {"type": "string", "description": WORDS, "maxLength": 9}
    schema = {"title": WORDS, "properties": {"city": city}, "additionalProperties": False}
    assert text_of(json=schema) == "city"
    assert text_of(json_object=True) == grammar_text(None) == ""
