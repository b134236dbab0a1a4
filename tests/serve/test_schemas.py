"""Schemas of the shapes that applications send. `test_structured.py` tries real ones too, where
they are at hand."""

import json

import jsonschema
import pytest

from tests.serve.test_structured import CLOSING, chat, following

TEXT = {"type": "string", "maxLength": 6}
COUNT = {"type": "integer", "minimum": 1, "maximum": 50}


def record(**fields):
    """Closed, since a model of random weights would write a further key that never ends."""
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


SCHEMAS = {
    "function arguments": record(city=TEXT | {"description": "Where."}, unit={"enum": ["C", "F"]}),
    "optional fields": record(id=COUNT, note=TEXT) | {"required": ["id"]},
    "nested lists": record(
        rows={"type": "array", "items": record(n=COUNT), "minItems": 2, "maxItems": 3}
    ),
    "nullable": record(a={"type": ["boolean", "null"]}, b={"anyOf": [COUNT, {"type": "null"}]}),
    "tagged union": {
        "oneOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "owl"})]
    },
    "intersection": {"allOf": [record(a=COUNT), {"properties": {"a": {"minimum": 40}}}]},
    "draft 7 definitions": record(home={"$ref": "#/definitions/place"})
    | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"place": record(zip={"type": "string", "pattern": "^[0-9]{5}$"})},
    },
    "recursive": record(name=TEXT, children={"type": "array", "items": {"$ref": "#"}}),
    "formats": record(day={"type": "string", "format": "date"}),
    "map": record() | {"patternProperties": {"^[a-c]$": {"type": "boolean"}}, "maxProperties": 1},
    "tuple": {"type": "array", "prefixItems": [COUNT, TEXT], "items": False, "minItems": 2},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_answer_to_a_schema_validates_and_equals_plain_decoding(roomy, name):
    options = following(SCHEMAS[name]) | {"logit_bias": CLOSING}
    [choice] = chat(roomy, **options).choices
    assert [choice] == chat(roomy, speculation=False, **options).choices
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), SCHEMAS[name])
