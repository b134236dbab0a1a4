"""Structured output and tool calls, with speculation on."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest
import regex

from draftloop.engine.grammar import CompiledGrammar
from tests import tiny
from tests.processes import ROOT

SCHEMAS = Path(ROOT.parent / "shared/data/json_schemas.jsonl")
HELLO = [{"role": "user", "content": "red cat"}]
PET = {
    "type": "object",
    "properties": {
        "animal": {"$ref": "#/$defs/animal"},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
        "name": {"type": "string", "maxLength": 8},
    },
    "required": ["animal", "legs", "name"],
    "additionalProperties": False,
    "$defs": {"animal": {"enum": ["cat", "owl"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "adopt", "parameters": PET}},
    {"type": "function", "function": {"name": "wait"}},
]
# So that a model of random weights closes its strings, lists and objects.
CLOSING = {"1": 9, "60": 9, "92": 9, "11": 5, "256": 9}
ASKING_NOTHING = {
    "disable_any_whitespace": True,
    "disable_fallback": True,
    "disable_additional_properties": False,
    "whitespace_pattern": None,
    "structural_tag": None,
    "grammar": None,
}


def chat(server, messages=HELLO, temperature=0, max_tokens=200, stream=False, **body):
    return server.client.chat.completions.create(
        model=server.name,
        messages=messages,
        temperature=temperature,
        max_tokens=max_tokens,
        stream=stream,
        extra_body=body,
    )


def following(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def test_10_schema_requests_among_free_ones_validate_and_equal_plain_decoding(roomy):
    def ask(seed):
        options = {"temperature": 1, "seed": seed, "max_tokens": 16 if seed % 5 == 0 else 120}
        options |= following(PET) if seed % 5 else {}
        fast = chat(roomy, **options)
        assert seed > 25 or fast.choices == chat(roomy, speculation=False, **options).choices
        return fast

    with ThreadPoolExecutor(16) as clients:
        answers = [x for seed, x in enumerate(clients.map(ask, range(250))) if seed % 5]
    for answer in answers:
        assert answer.choices[0].finish_reason == "stop"
        jsonschema.validate(json.loads(answer.choices[0].message.content), PET)
        assert answer.speculation["steps"] < answer.usage.completion_tokens / 2


@pytest.mark.skipif(not SCHEMAS.exists(), reason="the shared schemas are absent")
def test_real_schemas_compile_and_their_answers_validate(roomy):
    schemas = [json.loads(line)["schema"] for line in SCHEMAS.read_text().splitlines()]

    def ask(schema):
        options = following(schema) | {"logit_bias": CLOSING, "max_tokens": 100}
        try:
            fast = chat(roomy, **options).choices
        except openai.BadRequestError as error:
            assert error.param == "response_format"
            return "refused"
        assert fast == chat(roomy, speculation=False, **options).choices
        if fast[0].finish_reason == "stop":
            jsonschema.validate(json.loads(fast[0].message.content), schema)
        return fast[0].finish_reason

    with ThreadPoolExecutor(4) as clients:
        outcomes = list(clients.map(ask, schemas))
    print({outcome: outcomes.count(outcome) for outcome in set(outcomes)})
    assert outcomes.count("refused") <= 0.1 * len(schemas) < outcomes.count("stop")


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]\n é"}, r"\d{3}/[a-c]\n é"),
        ({"structured_outputs": {"regex": "(ab){2,9}"}}, "(ab){2,9}"),
        ({"structured_outputs": {"choice": ['say "yes"', "naïve 🦉"]}}, 'say "yes"|naïve 🦉'),
        ({"guided_choice": ["a", "ab", ""]}, "a|ab|"),
        ({"guided_choice": ["a.\t/\\|(\n", "$^"]}, r"a\.\t/\\\|\(\n|\$\^"),
        ({"guided_choice": [f"w{n}" for n in range(2500)]}, r"w\d+"),
        ({"structured_outputs": {"grammar": 'root ::= "(" root ")" | [a-c]'}}, r"\(*[a-c]\)*"),
        ({"guided_grammar": 'start: "say " WORD\nWORD: /[xy]{2}\\t/'}, "say [xy]{2}\t"),
        ({"guided_regex": "\ta\t"}, "\ta\t"),
        ({"structured_outputs": {"regex": "a", **ASKING_NOTHING}}, "a"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"response_format": {"type": "json_object"}, "logit_bias": CLOSING}, r"\{.*\}"),
    ],
)
def test_each_spelling_binds_every_choice(roomy, body, pattern):
    for choice in chat(roomy, temperature=1, seed=1, n=4, **body).choices:
        # `re` knows only the digits of its Python's Unicode, and the grammar knows newer ones.
        assert regex.fullmatch(pattern, choice.message.content, regex.DOTALL)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("whitespace_pattern", " *"),
        ("disable_additional_properties", True),
        ("structural_tag", "{}"),
    ],
)
def test_an_option_of_vllms_that_is_not_honoured_is_refused_by_name(roomy, name, value):
    with pytest.raises(openai.BadRequestError, match=f"{name}: this server does not support"):
        chat(roomy, structured_outputs={"json": PET, name: value})


@pytest.mark.parametrize(
    "grammar",
    [
        "",
        "root ::= missing",
        'root ::= "a',
        'start: "a" (',
        '%llguidance {"no_forcing": false}\nstart: "a"',
    ],
)
def test_a_faulty_grammar_is_refused_with_its_cause(roomy, grammar):
    with pytest.raises(openai.BadRequestError, match=r"cannot be enforced: \S") as refusal:
        chat(roomy, structured_outputs={"grammar": grammar})
    assert refusal.value.param == "structured_outputs"


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "schema": PET},
        {"type": "json_schema", "json_schema": PET},
        {"type": "json_schema", "json_schema": {"name": "x", "shema": PET}},
        {"type": "json_schema", "json_schema": {"schema": {"name": "x", "schema": PET}}},
        {"type": "json_schema", "json_schema": {"schema": {"type": "object", "propertes": {}}}},
        {"type": "json_schema", "json_schema": {"schema": {"legs": "integer"}}},
        {"type": "json_object", "schema": PET},
        {"type": "json_object", "json_schema": {"schema": PET}},
        {"type": "text", "json_schema": {"schema": PET}},
    ],
)
def test_a_misplaced_schema_is_refused_and_does_not_allow_any_object(roomy, response_format):
    with pytest.raises(openai.BadRequestError, match="schema") as refusal:
        chat(roomy, response_format=response_format)
    assert refusal.value.param == "response_format"


def test_forced_text_of_any_length_is_served_as_far_as_the_answer_goes(roomy):
    [choice] = chat(roomy, guided_regex="[xy](a{1000}){1000}{1000}", max_tokens=150).choices
    assert choice.message.content[1:] == "a" * 149


def test_forced_tokens_are_free_and_forbidden_drafts_are_not_verified(roomy):
    text = "the owl " * 6
    speculation = chat(
        roomy, [{"role": "user", "content": "the cat the dog"}], guided_choice=[text]
    ).speculation
    assert speculation["steps"] <= 4
    assert speculation["accepted"] == speculation["drafted"]


def test_a_grammar_that_fails_in_an_answer_fails_that_request_alone(roomy, monkeypatch):
    advance = CompiledGrammar.advance
    monkeypatch.setattr(CompiledGrammar, "advance", lambda self, token: advance(self, tiny.END + 1))
    with pytest.raises(openai.BadRequestError, match="could not be enforced"):
        chat(roomy, guided_regex="a+")
    with pytest.raises(openai.APIError, match="could not be enforced"):
        list(chat(roomy, guided_regex="a+", stream=True))
    assert chat(roomy, max_tokens=2).choices


def test_a_format_beside_tools_leaves_the_model_both_ways(roomy):
    options = following(PET) | {"tools": TOOLS[:1], "temperature": 1, "seed": 1}
    for first, reason in ("{", "stop"), ("<", "tool_calls"):
        bias = {roomy.source.encode(first, False)[0]: 50}
        [choice] = chat(roomy, logit_bias=bias, **options).choices
        assert choice.finish_reason == reason
        calls = choice.message.tool_calls
        text = calls[0].function.arguments if calls else choice.message.content
        jsonschema.validate(json.loads(text), PET)


def test_a_demanded_call_has_an_object_of_arguments(roomy):
    def ask(parameters):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        return chat(roomy, tools=tools, tool_choice="required", logit_bias=CLOSING).choices[0]

    assert ask({"properties": {}, "additionalProperties": False}).finish_reason == "tool_calls"
    with pytest.raises(openai.BadRequestError, match="must be an object"):
        ask({"type": "string"})


@pytest.mark.parametrize(
    "demand", ["required", {"type": "function", "function": {"name": "adopt"}}]
)
def test_a_demanded_call_fits_its_tool_streams_and_can_be_answered(roomy, demand):
    options = {"tools": TOOLS[: 1 if demand == "required" else 2], "tool_choice": demand}
    [choice] = chat(roomy, **options).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "adopt",
    )
    jsonschema.validate(json.loads(call.function.arguments), PET)
    with roomy.client.chat.completions.stream(
        model=roomy.name, messages=HELLO, temperature=0, **options
    ) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    later = [
        *HELLO,
        choice.message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "7"},
    ]
    body = {"messages": later, "tools": TOOLS}
    tokens = roomy.client.post(
        f"http://127.0.0.1:{roomy.port}/tokenize", body=body, cast_to=object
    )["tokens"]
    prompt = roomy.source.decode(tokens)
    assert all(
        part in prompt for part in ('"wait"', '<tool_call>{"name": "adopt"', "<tool_response>7")
    )
    assert chat(roomy, max_tokens=2, **body).usage.prompt_tokens == len(tokens)


@pytest.mark.parametrize(("legs", "calls"), [(4, True), (400, False)])
def test_a_strict_tool_is_called_only_with_arguments_that_fit(roomy, legs, calls):
    text = json.dumps({"name": "adopt", "arguments": {"animal": "cat", "legs": legs, "name": "é"}})
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    options = {
        "tools": strict,
        "guided_choice": [text],
        "logit_bias": {"19": 50},
        "n": 8,
        "seed": 1,
    }
    messages = [x.message for x in chat(roomy, temperature=1, **options).choices]
    assert any(x.content == text for x in messages) != calls
    assert all(
        '"legs": 400' not in c.function.arguments for x in messages for c in x.tool_calls or ()
    )
