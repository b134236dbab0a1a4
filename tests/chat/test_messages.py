import json

import pytest
from openai.types.chat import ChatCompletionMessage

from draftloop.chat.messages import as_openai, normalise
from draftloop.errors import RequestError
from draftloop.serve.messages import encode_chat
from tests.chat.habits import Words, call, template, tool, turn

ARGUMENTS = {"port": "Arva", "day": None}
WRITTEN = json.dumps(ARGUMENTS)
SENT = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": WRITTEN}}
BARE = {"name": "tide", "arguments": ARGUMENTS}
ASKS, ANSWERS = turn("user", "When?"), turn("tool", "noon", tool_call_id="c1")


def text(value, kind="text"):
    return {"type": kind, "text": value}


LAYOUTS = {
    "openai": [
        turn("user", [text("When?")], name=None),
        turn("assistant", "Wait.", tool_calls=[SENT | {"index": 0}], reasoning="Look.")
        | {"refusal": None, "annotations": [], "audio": None, "function_call": None},
        ANSWERS,
    ],
    "sdk": [
        ASKS,
        ChatCompletionMessage(
            role="assistant", content="Wait.", tool_calls=[SENT], reasoning="Look."
        ),
        ANSWERS,
    ],
    "anthropic": [
        ASKS,
        turn(
            "assistant",
            [
                {"type": "thinking", "thinking": "Look.", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                text("Wait."),
                {"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS},
            ],
        ),
        turn("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [text("noon")]}]),
    ],
    "responses": [
        turn("user", [text("When?", "input_text")], type="message"),
        {"type": "reasoning", "id": "r1", "summary": [text("Look.", "summary_text")]},
        turn("assistant", [text("Wait.", "output_text")], type="message"),
        {"type": "function_call", "id": "f1", "call_id": "c1"} | SENT["function"],
        {"type": "function_call_output", "call_id": "c1", "output": "noon"},
    ],
    "cells of json": [
        json.dumps(ASKS),
        turn("assistant", "Wait.", tool_calls=json.dumps([SENT]), thinking="Look."),
        ANSWERS,
    ],
}
WITHOUT_IDS = {
    "legacy": [turn("assistant", None, function_call=SENT["function"]), turn("function", "noon")],
    "llama-factory": [
        {"from": "function_call", "value": json.dumps(BARE)},
        {"from": "observation", "value": "noon"},
    ],
    "ms-swift": [turn("tool_call", json.dumps(SENT["function"])), turn("tool_response", "noon")],
    "trl": [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": BARE}]},
        turn("tool", "noon"),
    ],
    "flat": [turn("assistant", "", tool_calls=[BARE]), turn("ipython", "noon")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_turns(layout):
    calls = [call("c1", **ARGUMENTS)]
    expected = [
        ASKS,
        turn("assistant", "Wait.", reasoning_content="Look.", tool_calls=calls),
        ANSWERS,
    ]
    assert normalise(LAYOUTS[layout]).turns == expected
    assert normalise(expected).turns == normalise(as_openai(expected)).turns == expected
    assert as_openai(expected)[1]["tool_calls"] == [SENT]


@pytest.mark.parametrize("layout", WITHOUT_IDS)
def test_calls_without_ids_are_read_as_calls(layout):
    called = turn("assistant", "", tool_calls=[{"type": "function", "function": BARE}])
    assert normalise(WITHOUT_IDS[layout]).turns == [called, turn("tool", "noon")]


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (turn("developer", [text("a"), text("b")]), turn("system", "a\nb")),
        (turn("assistant", None, tool_calls=[]), turn("assistant", "")),
        (turn("assistant", None, refusal="No."), turn("assistant", "No.")),
        (turn("assistant", [{"type": "refusal", "refusal": "No."}]), turn("assistant", "No.")),
        (turn("function_call", "not JSON"), turn("assistant", "not JSON")),
        (turn("tool", {"at": None}), turn("tool", '{"at": null}')),
        (turn("tool", [{"type": "ebb"}, 2]), turn("tool", '[{"type": "ebb"}, 2]')),
        (turn("tool", None), turn("tool", "")),
        (turn("user", '{"type": "image"}'), turn("user", '{"type": "image"}')),
    ],
)
def test_an_unusual_turn_keeps_its_text(given, read):
    assert normalise([given]).turns == [read]


@pytest.mark.parametrize(
    ("written", "read"),
    [("", {}), ("null", {}), (None, {}), ('{"cut', '{"cut'), ("[1]", "[1]"), ("[" * 9999,) * 2],
    ids=lambda value: str(value)[:8],
)
def test_arguments_that_are_no_object_are_kept_as_text(written, read):
    [said] = normalise([turn("assistant", "", function_call=BARE | {"arguments": written})]).turns
    assert said["tool_calls"][0]["function"]["arguments"] == read


def test_results_come_before_the_text_of_the_turn_that_holds_them():
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "noon"}
    assert normalise([turn("user", [result, text("When?")])]).turns == [ANSWERS, ASKS]


def test_every_layout_gives_the_same_tools():
    function = tool()["function"]
    anthropic = {
        "name": "tide",
        "description": "Gives tides.",
        "input_schema": function["parameters"],
    }
    flat = function | {"type": "function", "strict": True}
    quoted = function | {"parameters": json.dumps(function["parameters"])}
    for tools in [tool()], [anthropic], [flat], json.dumps([function]), [json.dumps(quoted)]:
        assert normalise([ASKS], tools).tools == [tool()]
    assert normalise([turn("system", "a", tools=json.dumps([function]))]).tools == [tool()]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            turn("user", [text("a"), {"type": "image_url", "image_url": {}}]),
            "image_url' needs a data: URL",
        ),
        (turn("tool", [{"type": "image", "source": {}}]), "'image' needs a data: URL"),
        (turn("system", [{"type": "image", "url": "data:"}]), "only a user's turn"),
        (turn("user", [{"type": "input_audio"}]), "not a part of type 'input_audio'"),
        (turn("user", [{"type": "text"}]), "needs its text"),
        (turn("user", None), "role and content"),
        (turn("user", 7), "role and content"),
        (turn("user", "a", tool_calls=[SENT]), "only an assistant"),
        (turn("assistant", "a", tool_calls=[{"id": "c1"}]), "function with a name"),
        (turn("<|start|>", "a"), "no known role"),
        ({"type": "item_reference", "id": "m1"}, "item_reference"),
        ("When?", "role and content"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(message, cause):
    with pytest.raises(RequestError, match=f"^messages.1: .*{cause}"):
        normalise([ASKS, message])


def test_a_role_of_the_templates_own_is_kept_but_no_client_can_make_one_up():
    messages = [turn("stop", "a"), ASKS]
    assert normalise(messages).turns == messages
    with pytest.raises(RequestError, match="'stop' is no known role"):
        encode_chat(messages, [], Words(template=template()))


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "The tide is low."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "The tide is low."}]},
    ],
)
def test_reasoning_that_a_gateway_lists_in_blocks_is_kept(thought):
    turn = {"role": "assistant", "content": "Wait."}
    plain = normalise([turn | {"reasoning": "The tide is low."}])
    assert normalise([turn | thought]) == plain != normalise([turn])
