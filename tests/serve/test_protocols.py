"""The Responses and Messages APIs are a chat in other words."""

import json
import logging

import pytest

from draftloop.data.traffic import user_key
from draftloop.engine.grammar import CompiledGrammar
from draftloop.serve import limits
from tests.scripted import in_process
from tests.serve import ferry as f
from tests.serve.ferry import CHAT, MESSAGES, RESPONSES, TOOLS, USER, asking, events
from tests.serve.proxy.asking import stored

COUNT = f"{MESSAGES}/count_tokens"
FORMAT = {"type": "json_schema", "schema": f.SCHEMA}
FORMATS = {
    CHAT: {"response_format": {"type": "json_schema", "json_schema": {"schema": f.SCHEMA}}},
    RESPONSES: {"text": {"format": FORMAT}},
    MESSAGES: {"output_config": {"format": FORMAT}},
}
THINKING_OFF = {
    CHAT: {"reasoning_effort": "none"},
    RESPONSES: {"reasoning": {"effort": "none"}},
    MESSAGES: {"thinking": {"type": "disabled"}},
}
IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}


def ask(client, path, **fields):
    return client.post(path, json=asking(path, **fields)).raise_for_status().json()


def stream(client, path, **fields):
    return events(client.post(path, json=asking(path, stream=True, **fields)))


def refusal(reply, path):
    """The status and the message, once the body is known to have its API's shape."""
    body = reply.json()
    if path.startswith(MESSAGES):
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    else:
        assert body["error"].keys() == {"type", "message", "param", "code"}
    return reply.status_code, body["error"]["message"]


def after_a_call(path):
    """A system turn, a question, an answer with thinking and a call, and the call's result."""
    system, call = "Be brief.", {"name": "ferry", "arguments": f.ARGUMENTS}
    if path == CHAT:
        said = {"role": "assistant", "reasoning": f.THOUGHT, "content": f.TEXT}
        said["tool_calls"] = [{"id": "c", "type": "function", "function": call}]
        result = {"role": "tool", "tool_call_id": "c", "content": f.RESULT}
        return {"turns": [{"role": "system", "content": system}, USER, said, result]}
    if path == RESPONSES:
        items = [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": f.THOUGHT}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": f.TEXT}]},
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": f.RESULT},
        ]
        return {"instructions": system, "turns": [USER, *items]}
    blocks = [
        {"type": "thinking", "thinking": f.THOUGHT, "signature": ""},
        {"type": "text", "text": f.TEXT},
        {"type": "tool_use", "id": "c", "name": "ferry", "input": {"dock": 2}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": f.RESULT}]
    turns = [USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": result}]
    return {"system": [{"type": "text", "text": system}], "turns": turns}


def test_the_same_conversation_gives_the_same_tokens_through_all_three_apis(tmp_path):
    folder, paths = f.write_rambler(tmp_path / "model"), (CHAT, RESPONSES, MESSAGES)
    sampled = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
    with in_process(folder, tmp_path, **{"serve.capture": True}) as client:
        for path in paths:
            conversation = after_a_call(path) | {"tools": TOOLS[path]}
            ask(client, path, **conversation)
            stream(client, path, **conversation, **sampled)
            ask(client, path, **conversation, **THINKING_OFF[path])
            ask(client, path, thinking_token_budget=4, **sampled, **FORMATS[path])
        counted = client.post(COUNT, json=asking(MESSAGES, **conversation)).json()
    traces = stored(client.endpoint.config)
    texts = [tuple(trace.text) for trace in traces]
    assert (texts, len(set(texts))) == (texts[:4] * 3, 4)
    assert counted == {"input_tokens": traces[0].prompt_length}
    prompt = client.endpoint.source.decode(texts[0])
    assert all(x in prompt for x in ("Departures", "brief", f.THOUGHT, f.ARGUMENTS, f.RESULT))


def test_a_response_has_an_item_for_each_part_and_its_stream_adds_up_to_it(ferry):
    def without_ids(output):
        return [{key: x for key, x in item.items() if not key.endswith("id")} for item in output]

    whole = ask(ferry, RESPONSES, tools=TOOLS[RESPONSES])
    thought, text, call = whole["output"]
    assert (thought["content"][0]["text"], text["content"][0]["text"]) == (f.THOUGHT, f.TEXT)
    assert (call["name"], call["arguments"], whole["status"]) == ("ferry", f.ARGUMENTS, "completed")
    assert whole["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}

    found = stream(ferry, RESPONSES, tools=TOOLS[RESPONSES])
    output = found[-1]["response"]["output"]
    assert [x["sequence_number"] for x in found] == list(range(len(found)))
    assert (found[0]["type"], found[-1]["type"]) == ("response.created", "response.completed")
    assert [x["item"] for x in found if x["type"] == "response.output_item.done"] == output
    assert without_ids(output) == without_ids(whole["output"])
    for item, expected in zip(output, (f.THOUGHT, f.TEXT, f.ARGUMENTS), strict=True):
        assert (
            "".join(x.get("delta", "") for x in found if x.get("item_id") == item["id"]) == expected
        )


def test_a_response_that_is_cut_off_says_so(ferry):
    whole = ask(ferry, RESPONSES, limit=2)
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (whole["status"], whole["output"][0]["status"]) == ("incomplete", "incomplete")
    last = stream(ferry, RESPONSES, limit=8, tools=TOOLS[RESPONSES])[-1]
    assert last["type"] == "response.incomplete"
    assert [x["status"] for x in last["response"]["output"]] == [*["completed"] * 2, "incomplete"]


def test_a_message_has_a_block_for_each_part_and_its_stream_adds_up_to_it(ferry):
    whole = ask(ferry, MESSAGES, tools=TOOLS[MESSAGES])
    thought, text, call = whole["content"]
    assert (thought["thinking"], text["text"], call["input"]) == (f.THOUGHT, f.TEXT, {"dock": 2})
    assert whole["stop_reason"] == "tool_use"

    start, *middle, end, stop = stream(ferry, MESSAGES, tools=TOOLS[MESSAGES])
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    assert [x["index"] for x in middle] == sorted(x["index"] for x in middle)
    expected = {"thinking": f.THOUGHT, "text": f.TEXT, "partial_json": f.ARGUMENTS}
    for index, (field, written) in enumerate(expected.items()):
        opened, *deltas, closed = (x for x in middle if x["index"] == index)
        assert opened["content_block"]["type"] == whole["content"][index]["type"]
        assert "".join(x["delta"][field] for x in deltas) == written
        assert closed["type"] == "content_block_stop"
    used, body = end["usage"], asking(MESSAGES, tools=TOOLS[MESSAGES])
    assert (end["delta"]["stop_reason"], used["output_tokens"]) == ("tool_use", len(f.SCRIPT) + 1)
    assert used["cache_read_input_tokens"] > 0
    assert ferry.post(COUNT, json=body).json() == {
        "input_tokens": used["input_tokens"] + used["cache_read_input_tokens"]
    }


@pytest.mark.parametrize(
    ("fields", "reason", "sequence"),
    [
        ({}, "end_turn", None),
        ({"limit": 3}, "max_tokens", None),
        ({"stop_sequences": ["never", "ment", "One mo"]}, "stop_sequence", "One mo"),
        ({"stop_sequences": ["never", "</think>"]}, "stop_sequence", "</think>"),
        ({"stop_sequences": ["never"]}, "end_turn", None),
    ],
)
def test_a_message_says_why_it_stopped(ferry, fields, reason, sequence):
    for stop in ask(ferry, MESSAGES, **fields), stream(ferry, MESSAGES, **fields)[-2]["delta"]:
        assert (stop["stop_reason"], stop["stop_sequence"]) == (reason, sequence)


def test_a_message_cannot_name_two_users(ferry):
    body = asking(MESSAGES, limit=1, metadata={"user_id": "ann"})
    assert ferry.post(MESSAGES, json=body | {"user": "ann"}).status_code == 200
    status, message = refusal(ferry.post(MESSAGES, json=body | {"user": "bob"}), MESSAGES)
    assert (status, message.startswith("user: it differs from metadata.user_id")) == (400, True)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, FORMATS[CHAT], "response_format"),
        (CHAT, {"guided_regex": "a+"}, "guided_regex"),
        (CHAT, {"tools": TOOLS[CHAT], "tool_choice": "required"}, "tool_choice"),
        (MESSAGES, FORMATS[MESSAGES], "output_config.format"),
        (MESSAGES, {"tools": TOOLS[MESSAGES], "tool_choice": {"type": "any"}}, "tool_choice"),
        (
            RESPONSES,
            FORMATS[RESPONSES] | {"continue_final_message": True},
            "continue_final_message",
        ),
    ],
)
def test_a_grammar_is_refused_for_an_answer_that_is_already_begun(ferry, path, fields, named):
    fields = fields | ({"continue_final_message": True} if path == CHAT else {})
    for begun in "{", "<think>So.</think>{":
        body = asking(path, [USER, {"role": "assistant", "content": begun}], **fields)
        status, message = refusal(ferry.post(path, json=body), path)
        assert (status, named in message) == (400, True)


def test_a_grammar_follows_thinking_that_is_already_begun(ferry):
    turns = [USER, {"role": "assistant", "content": "<think>\nThe board"}]
    reply = ask(ferry, MESSAGES, turns=turns, **FORMATS[MESSAGES])
    assert reply["content"][-1] == {"type": "text", "text": f.ARGUMENTS}


def test_a_message_continues_a_last_turn_of_the_assistants(ferry):
    reply = ask(ferry, MESSAGES, turns=[USER, {"role": "assistant", "content": "It leaves"}])
    assert reply["content"] == [{"type": "text", "text": " at nine."}]


def test_a_messages_thinking_has_a_budget_and_can_be_omitted(ferry):
    reply = ask(ferry, MESSAGES, thinking={"type": "enabled", "budget_tokens": 1})
    assert reply["content"][0]["thinking"] == "The board"
    omitted = {"thinking": {"type": "adaptive", "display": "omitted"}}
    assert ask(ferry, MESSAGES, **omitted)["content"][0]["thinking"] == ""
    assert "board" not in json.dumps(stream(ferry, MESSAGES, **omitted))


@pytest.mark.parametrize(
    ("path", "choice", "calls"),
    [
        (RESPONSES, "required", True),
        (RESPONSES, {"type": "function", "name": "ferry"}, True),
        (RESPONSES, "none", False),
        (MESSAGES, {"type": "any"}, True),
        (MESSAGES, {"type": "tool", "name": "ferry"}, True),
        (MESSAGES, {"type": "none"}, False),
    ],
)
def test_tool_choice_demands_or_forbids_a_call(ferry, path, choice, calls):
    reply = ask(ferry, path, limit=80, tools=TOOLS[path], tool_choice=choice)
    _, block = reply["output" if path == RESPONSES else "content"]
    assert (block.get("name") == "ferry") == calls


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"prompt": {"id": "p"}}, "prompt"),
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"tool_choice": "required"}, "tool_choice"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (RESPONSES, {"text": {"format": FORMAT | {"schema": {"not": {}}}}}, "text.format"),
        (RESPONSES, {"reasoning": {"effort": "utmost"}}, "reasoning.effort"),
        (RESPONSES, {"turns": [USER, IMAGE], "instructions": "a"}, "input.1"),
        (RESPONSES, {"turns": [{"type": "item_reference", "id": "a"}]}, "input.0"),
        (RESPONSES, {"turns": []}, "input"),
        (RESPONSES, {"input": "a" * 3000}, "input"),
        (RESPONSES, {"limit": 3000}, "max_output_tokens"),
        (RESPONSES, {"max_tokens": 3}, "max_tokens"),
        (RESPONSES, {"n": 2}, "n"),
        (MESSAGES, {"limit": None}, "max_tokens"),
        (MESSAGES, {"limit": 3000}, "max_tokens"),
        (MESSAGES, {"temperature": "hot"}, "temperature"),
        (MESSAGES, {"turns": [USER, IMAGE], "system": "a"}, "messages.1"),
        (MESSAGES, {"system": IMAGE["content"]}, "system"),
        (MESSAGES, {"turns": after_a_call(MESSAGES)["turns"][:2]}, "messages"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        (MESSAGES, {"tools": TOOLS[MESSAGES], "tool_choice": {"type": "tool"}}, "tool_choice"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (MESSAGES, {"thinking": {"type": "deep"}}, "thinking.type"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (MESSAGES, {"container": "c"}, "container"),
        (MESSAGES, {"context_management": {"edits": [{"type": "a"}]}}, "context_management"),
        (
            MESSAGES,
            {"output_config": {"format": FORMAT | {"schema": {"not": {}}}}},
            "output_config",
        ),
        (MESSAGES, {"best_of": 2}, "best_of"),
        (COUNT, {"turns": [IMAGE]}, "messages.0"),
        (COUNT, {"chat_template": "a"}, "chat_template"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_in_its_apis_shape(ferry, path, fields, named):
    reply = ferry.post(path, json=asking(path, **fields))
    status, message = refusal(reply, path)
    assert (status, message[: len(named)]) == (400, named)
    assert path != RESPONSES or reply.json()["error"]["param"] == named.partition(".")[0]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT])
def test_bad_bodies_other_models_and_a_full_queue_are_refused_as_in_a_chat(
    ferry, path, monkeypatch
):
    assert refusal(ferry.post(path, content=b"[1"), path)[0] == 400
    assert refusal(ferry.post(path, content=b" " * (limits.BODY_BYTES + 1)), path)[0] == 413
    assert refusal(ferry.post(path, json=asking(path, model="other")), path)[0] == 404
    assert refusal(ferry.get(path), path)[0] == 405
    crowd = asking(path, [USER] * (limits.MESSAGES + 1))
    assert refusal(ferry.post(path, json=crowd), path)[0] == 400
    if path != COUNT:
        monkeypatch.setattr("draftloop.serve.endpoint.queue_is_full", lambda *_: True)
        assert refusal(ferry.post(path, json=asking(path)), path)[0] == 429


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stream_that_fails_ends_with_its_apis_error_event(ferry, path, monkeypatch):
    advance, end = CompiledGrammar.advance, ferry.endpoint.source.end_token
    monkeypatch.setattr(CompiledGrammar, "advance", lambda self, token: advance(self, end))
    last = stream(ferry, path, **FORMATS[path])[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "invalid_request_error")


def test_keys_routes_store_and_the_access_log_hold_for_every_api(ferry, tmp_path, caplog):
    settings = {"serve.capture": True, "serve.keys": [{"key": "k", "route": "docks"}]}
    senders = {RESPONSES: {"user": "ann"}, MESSAGES: {"metadata": {"user_id": "ann"}}}
    caplog.set_level(logging.INFO, "draftloop.requests")
    with in_process(ferry.endpoint.config.target, tmp_path, **settings) as client:
        for path in RESPONSES, MESSAGES, COUNT:
            for wrong in {}, {"x-api-key": "x"}, {"Authorization": "k"}:
                assert refusal(client.post(path, json=asking(path), headers=wrong), path)[0] == 401
        for path, sender in senders.items():
            for headers in {"x-api-key": "k"}, {"Authorization": "Bearer k", "x-api-key": "x"}:
                client.headers = headers | {"X-Request-Id": path[4:]}
                ask(client, path, **sender)
                ask(client, path, store=False)
    traces, source = stored(client.endpoint.config), client.endpoint.source
    assert [(x.route, x.user) for x in traces] == [("docks", user_key("ann"))] * 4
    kept = {source.decode(x.text[x.prompt_length :], skip_special_tokens=False) for x in traces}
    assert kept == {"".join([*f.SCRIPT, "<end>"])}  # with its thinking
    assert [caplog.text.count(f"request={x[4:]} route=docks") for x in senders] == [4, 4]
    assert (caplog.text.count("status=401"), f.QUESTION in caplog.text) == (9, False)
