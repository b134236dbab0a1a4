"""What goes over the wire, against the types of OpenAI's client, and against OpenAI's
specification where a copy of it lies beside the checkout."""

import gzip
import json
from typing import Literal

import jsonschema
import openai
import pytest
import yaml
from openai import types
from pydantic import TypeAdapter, ValidationError, create_model

from tests.processes import ROOT
from tests.serve import ferry as f
from tests.serve.test_structured import HELLO, TOOLS

SPECIFICATION = ROOT.parent / "shared/data/openai-openapi.yaml.gz"
# By the specification's names. The client generates these types from it.
TYPES = {
    "CreateChatCompletionResponse": types.chat.ChatCompletion,
    "CreateChatCompletionStreamResponse": types.chat.ChatCompletionChunk,
    "CreateCompletionResponse": types.Completion,
    "Response": types.responses.Response,
    "ResponseStreamEvent": types.responses.ResponseStreamEvent,
    "Model": types.Model,
    "ListModelsResponse": create_model("Models", object=Literal["list"], data=list[types.Model]),
    "ErrorResponse": create_model("Error", error=types.ErrorObject),
}
STREAMED = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


def with_nulls(node):
    """The file still spells some nullable types as OpenAPI 3.0 did."""
    if isinstance(node, list):
        return [with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: with_nulls(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@pytest.fixture(scope="module", params=["client", "specification"])
def check(request):
    if request.param == "client":
        adapters = {name: TypeAdapter(kind) for name, kind in TYPES.items()}
        return lambda value, name: adapters[name].validate_python(value, strict=True)
    if not SPECIFICATION.exists():
        pytest.skip("the specification is absent")
    document = yaml.load(gzip.decompress(SPECIFICATION.read_bytes()), yaml.CSafeLoader)
    components = with_nulls(document["components"])

    def validate(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return validate


def post(server, path, body):
    with openai.DefaultHttpxClient(trust_env=False) as http:
        text = http.post(f"http://127.0.0.1:{server.port}/v1/{path}", json=body).text
    if not text.startswith("data: "):
        return [json.loads(text)]
    *events, done, _ = text.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 2, "logprobs": True, "top_logprobs": 2},
        {"tools": TOOLS, "tool_choice": "required"},
    ],
)
def test_chat_responses_and_chunks(roomy, check, options):
    body = {"messages": HELLO, "max_tokens": 120 if "tools" in options else 8} | options
    check(*post(roomy, "chat/completions", body), "CreateChatCompletionResponse")
    *chunks, last = post(roomy, "chat/completions", body | STREAMED)
    for chunk in (*chunks, last):
        check(chunk, "CreateChatCompletionStreamResponse")
    assert chunks[-1]["usage"] == last["usage"]


@pytest.mark.parametrize("options", [{}, {"prompt": [[1, 2], [3]], "n": 2, "logprobs": 2}])
def test_text_responses_and_chunks(roomy, check, options):
    body = {"prompt": "the owl"} | options
    check(*post(roomy, "completions", body), "CreateCompletionResponse")
    for chunk in post(roomy, "completions", body | STREAMED):
        # The specification has no null for an unfinished choice, which OpenAI itself sends.
        choices = [x | {"finish_reason": x["finish_reason"] or "stop"} for x in chunk["choices"]]
        check(chunk | {"choices": choices}, "CreateCompletionResponse")


@pytest.mark.parametrize(
    "options",
    [
        {"tools": f.TOOLS[f.RESPONSES], "instructions": "a", "metadata": {"a": "b"}},
        {"tools": f.TOOLS[f.RESPONSES], "tool_choice": {"type": "function", "name": "ferry"}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": f.SCHEMA}}},
        {"max_output_tokens": None, "reasoning": {"effort": "none"}},
    ],
)
def test_responses_and_their_events(ferry, check, options):
    body = f.asking(f.RESPONSES) | options
    check(ferry.post(f.RESPONSES, json=body).json(), "Response")
    for event in f.events(ferry.post(f.RESPONSES, json=body | {"stream": True})):
        check(event, "ResponseStreamEvent")


def test_models_and_errors(roomy, check):
    check(roomy.client.models.with_raw_response.list().http_response.json(), "ListModelsResponse")
    check(roomy.client.models.retrieve(roomy.name).to_dict(), "Model")
    for path, body in (
        ("completions", {}),
        ("completions", {"prompt": "a", "model": "b"}),
        ("x", {}),
    ):
        check(*post(roomy, path, body), "ErrorResponse")
    with pytest.raises((jsonschema.ValidationError, ValidationError)):
        check({"error": "text"}, "ErrorResponse")
