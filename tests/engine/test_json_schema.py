"""A restated schema allows what the client's schema allows, by jsonschema's judgement."""

import copy
import json
import re
import uuid
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLTokenizer

from draftloop.engine.grammar_sandbox import new_matcher
from draftloop.engine.json_schema import restate

BYTES = LLTokenizer("byte")
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
VALUES = [
    *(None, True, 1, 1.5, "", "a", "a/b"),
    *([], [1], [1, 1], ["a"], [1, "a"]),
    *({}, {"a": 1}, {"a": "x"}, {"b": 1}, {"a": 1, "b": 2}, {"abc": 1}, {"": 1}, {"a.": 1}),
]


def judge(schema):
    matcher = new_matcher(BYTES, f"%json {json.dumps(restate(copy.deepcopy(schema), {}))}")

    def accepts(value):
        own = matcher.deep_copy()
        return own.consume_tokens(list(json.dumps(value).encode())) and own.is_accepting()

    return accepts


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


PLACES = [
    lambda schema: holding(schema),
    lambda schema: holding({"anyOf": [{"allOf": [schema]}]}),
    lambda schema: {"type": "object", "additionalProperties": schema},
    lambda schema: holding({"$ref": "#/$defs/not"}) | {"$defs": {"not": schema}},
    lambda schema: holding({"$ref": "#/components/a~1b"}) | {"components": {"a/b": schema}},
]


@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}},
        {"propertyNames": True},
        {"propertyNames": {"enum": ["a", "a.", 1]}, "additionalProperties": {"type": "integer"}},
        {"propertyNames": {"pattern": "^a"}, "properties": {"a": {"type": "string"}, "b": {}}},
        {"propertyNames": {"type": "string", "minLength": 1, "maxLength": 2}},
        {"type": "string", "format": "path"},
        {"format": "password", "maxLength": 1},
        {"type": "string", "format": "starts_with", "pattern": "^a/"},
        {"uniqueItems": False},
        {"uniqueItems": True, "maxItems": 1},
        {"type": "string", "uniqueItems": True, "propertyNames": False},
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        {"not": False, "deprecated": True, "contentSchema": {"type": "null"}},
        {"if": {"type": "string"}},
        {"then": False, "maxContains": 0},
        {"contains": False, "minContains": 0},
        {"dependentRequired": {"a": []}, "dependentSchemas": {"a": {}}, "dependencies": {}},
        {"properties": {"a": {}}, "unevaluatedProperties": False},
        {"prefixItems": [{"type": "integer"}], "unevaluatedItems": {"type": "string"}},
        {"prefixItems": [{"type": "integer"}], "additionalItems": False},
    ],
    ids=json.dumps,
)
def test_a_keyword_that_can_be_restated_allows_the_same_values_at_any_depth(schema):
    for place in PLACES:
        accepts, valid = judge(place(schema)), jsonschema.Draft202012Validator(place(schema))
        assert [x for x in VALUES if accepts({"v": x}) != valid.is_valid({"v": x})] == []


def test_names_and_data_that_look_like_keywords_are_left_alone():
    data = {"format": "path", "uniqueItems": False, "propertyNames": {}}
    properties = {"format": {"const": data}, "deprecated": {"enum": [data]}, "not": {}}
    schema = {"properties": properties, "default": data, "additionalProperties": False}
    accepts = judge(schema)
    assert accepts({"format": data, "deprecated": data, "not": 1})
    assert not accepts({"format": {}}) and not accepts({"deprecated": {}})


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"if": {"type": "string"}, "then": False}, "then"),
        ({"contains": {}}, "contains"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"propertyNames": {"format": "date"}}, "propertyNames"),
        ({"propertyNames": {"pattern": "a", "maxLength": 2}}, "propertyNames"),
        ({"allOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"type": "string", "format": "regex", "pattern": "a"}, "regex"),
        ({"type": "string", "format": "credit-card"}, "credit-card"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"$ref": "#/$defs/b"}, {"$ref": "#/$defs/c"}]}, "oneOf"),
    ],
)
def test_what_cannot_be_enforced_is_refused_whatever_the_draft_or_the_client_says(schema, named):
    b, c = ({"type": "object", "properties": {"kind": {"const": x}}} for x in "bc")
    lenient = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
    rest = {"$defs": {"a": {"type": "integer"}, "b": b, "c": c}} | lenient
    for draft in {}, {"$schema": DRAFT_4}:
        with pytest.raises(ValueError, match=named):
            judge(holding(schema | lenient) | rest | draft)


def test_a_keyword_newer_than_the_stated_draft_is_enforced():
    accepts = judge(holding({"const": 1}) | {"$schema": DRAFT_4})
    assert accepts({"v": 1}) and not accepts({"v": 2})


@pytest.mark.parametrize(
    ("kind", "name", "good", "bad"),
    [
        *(
            ("string", f"uuid{n}", *(str(uuid.UUID(int=7, version=v)) for v in (n, n % 5 + 1)))
            for n in range(1, 6)
        ),
        ("string", "base64", "YQ==", "YQ="),
        ("string", "json-pointer", "/a~0", "/a~2"),
        ("string", "url", "https://example.org/a", "a b"),
        ("string", "ipvanyaddress", "::1", "1.2.3"),
        ("integer", "uint8", 255, 256),
    ],
)
def test_a_format_with_a_meaning_is_enforced(kind, name, good, bad):
    accepts = judge({"type": kind, "format": name})
    assert accepts(good) and not accepts(bad)


@pytest.mark.parametrize(
    ("pattern", "letters", "ending"),
    [(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "+-.01", ""), (ZOD_EMAIL, "a.'+", "@b.cd")],
)
def test_the_lookaheads_that_libraries_write_match_the_same_texts(pattern, letters, ending):
    accepts = judge({"type": "string", "pattern": pattern})
    for size in range(5):
        for text in ("".join(x) + ending for x in product(letters, repeat=size)):
            assert accepts(text) == bool(re.search(pattern, text)), text


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Owl(pydantic.BaseModel):
    kind: Literal["owl", "owlet"]
    wings: int


class Home(pydantic.BaseModel):
    key: pydantic.UUID4
    folder: Path
    secret: pydantic.SecretStr
    photo: bytes
    rent: Decimal
    rooms: dict[Literal["up", "down"], int]
    guests: dict[uuid.UUID, int]
    pet: Annotated[Cat | Owl, pydantic.Field(discriminator="kind")]


def test_a_pydantic_model_is_enforced():
    key = str(uuid.UUID(int=7, version=4))
    home = {"key": key, "folder": "/a", "secret": "b", "photo": "c", "rent": "1.5"}
    home |= {"rooms": {"up": 1}, "guests": {key: 2}, "pet": {"kind": "owlet", "wings": 2}}
    accepts = judge(Home.model_json_schema())
    assert accepts(home) and accepts(home | {"pet": {"kind": "cat"}})
    for wrong in {"pet": {}}, {"pet": {"kind": "owl"}}, {"rooms": {"a": 1}}, {"guests": {"a": 1}}:
        assert not accepts(home | wrong)
