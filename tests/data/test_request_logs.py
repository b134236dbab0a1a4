"""Each layout of a log gives the text that the model read and wrote."""

import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftloop.data.prompt_files.records import BadRecord
from draftloop.data.request_logs.exchange import Skip
from draftloop.data.request_logs.layouts import Logged
from draftloop.data.request_logs.tokens import tokens_of
from tests.chat.habits import Words, template
from tests.data.logs import assistant, chunk, completion, pair, user

ASKED = "<|start|>user<|role|>Tide?<|stop|><|start|>assistant<|role|>"
SAID = "At six.<|stop|>"
CALLED = '<think>Look.</think>Wait.(tide {"port": "Arva"})<|stop|>'
ASKING = {"messages": [user("Tide?")]}
ARGUMENTS = '{"port":"Arva"}'


def source(text=None, style="bytes"):
    words = Words(style, (text or template()).replace(" {{ m.name }}", ""))
    words.end_tokens = set(words.tokenizer.convert_tokens_to_ids(["<|stop|>", "</s>"]))
    words.shape = SimpleNamespace(context=200, vocab=len(words.tokenizer))
    return words


WORDS = source()


def texts(record, words=WORDS, column=None):
    found = [tokens_of(exchange, words, {}) for exchange in Logged(record, column).exchanges()]
    return [(words.text(tokens.prompt), words.text(tokens.answer)) for tokens in found]


def answered(response, **options):
    return {"request": ASKING | options, "response": response}


def events(*chunks):
    return "".join(f"data: {json.dumps(x)}\n\n" for x in chunks) + "data: [DONE]\n\n"


def anthropic(*content, stop_reason="end_turn", **fields):
    return {"type": "message", **assistant([*content]), "stop_reason": stop_reason, **fields}


def text_completion(*choices):
    listed = [{"index": at, "finish_reason": "stop", **x} for at, x in enumerate(choices)]
    return {"object": "text_completion", "choices": listed}


def part(text, kind="text"):
    return {"type": kind, "text": text}


STREAM = [chunk(role="assistant", content=""), chunk(content="At "), chunk("stop", content="six.")]
RESPONSE = {"object": "response", "status": "completed", "error": None, "text": {"format": {}}}
OUTPUT = [{"type": "message", **assistant([part("At six.", "output_text")])}]
PLAIN = {
    "pair": pair(),
    "flat": ASKING | {"response": completion()},
    "merged": ASKING | completion(),
    "last turn": {"messages": [user("Tide?"), assistant("At six.")]},
    "texts": {"prompt": "Tide?", "response": "At six."},
    "bodies as text": {
        "request_body": json.dumps(ASKING),
        "response_body": json.dumps(completion()),
    },
    "http": {
        "request": {"url": "/v1/chat/completions", "body": ASKING},
        "response": {"status_code": 200, "body": json.dumps(completion())},
    },
    "litellm": ASKING | {"call_type": "acompletion", "status": "success", "response": completion()},
    "litellm's callback": {"standard_logging_object": ASKING | {"response": completion()}},
    "spend log": {"messages": {}, "proxy_server_request": ASKING, "response": completion()},
    "chunks": answered([*STREAM, {"choices": [], "usage": {}}]),
    "chunks as text": answered([*map(json.dumps, STREAM), "data: [DONE]"]),
    "events": answered(events(*STREAM)),
    "anthropic": answered(anthropic(part("At six."))),
    "anthropic's prefill": {
        "request": {"messages": [user("Tide?"), assistant("At")]},
        "response": anthropic(part(" six.")),
    },
    "responses": {
        "request": {"input": "Tide?", "text": {"format": {"type": "text"}}},
        "response": RESPONSE | {"output": OUTPUT},
    },
    "responses' events": {
        "request": {"input": [user("Tide?")]},
        "response": events(
            {"type": "response.created", "response": RESPONSE | {"status": "in_progress"}},
            {"type": "response.output_text.delta", "delta": "At"},
            {"type": "response.completed", "response": RESPONSE | {"output": OUTPUT}},
        ),
    },
}


@pytest.mark.parametrize("record", PLAIN.values(), ids=PLAIN)
def test_every_layout_gives_the_same_exchange(record):
    assert texts(record) == [(ASKED, SAID)]


def _block(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": x} for x in deltas)


USE = {"type": "tool_use", "id": "toolu_1", "name": "tide"}
CALL = {"id": "call_1", "function": {"name": "tide", "arguments": ARGUMENTS}}
CALLING = {
    "chat": {"choices": [{"message": assistant("Wait.", reasoning="Look.", tool_calls=[CALL])}]},
    "chunks": [
        chunk(reasoning_content="Lo"),
        chunk(reasoning_content="ok.", content="Wait."),
        chunk(tool_calls=[{"index": 0, "id": "call_1", "function": {"name": "tide"}}]),
        chunk(tool_calls=[{"index": 0, "function": {"name": None, "arguments": ARGUMENTS[:4]}}]),
        chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": ARGUMENTS[4:]}}]),
    ],
    "anthropic": anthropic(
        {"type": "thinking", "thinking": "Look.", "signature": "x"},
        part("Wait."),
        USE | {"input": {"port": "Arva"}},
        stop_reason="tool_use",
    ),
    "anthropic's events": events(
        {"type": "message_start", "message": anthropic(stop_reason=None)},
        *_block(0, {"type": "thinking"}, {"type": "thinking_delta", "thinking": "Look."}),
        *_block(1, part(""), part("Wa", "text_delta"), part("it.", "text_delta")),
        *_block(2, USE | {"input": {}}, *({"partial_json": x} for x in ARGUMENTS.partition(":"))),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    ),
    "responses": {
        "output": [
            {"type": "reasoning", "content": [part("Look.", "reasoning_text")]},
            {"type": "message", **assistant([part("Wait.", "output_text")])},
            {"type": "function_call", "call_id": "call_1", **CALL["function"]},
        ]
    },
}


@pytest.mark.parametrize("response", CALLING.values(), ids=CALLING)
def test_reasoning_and_calls_are_written_as_the_template_writes_them(response):
    assert texts(answered(response)) == [(ASKED, CALLED)]


def test_what_a_template_cannot_write_is_kept_in_the_common_tags():
    [(_, said)] = texts(answered(CALLING["chat"]), source(template("no calls", "no reasoning")))
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Arva"}}</tool_call>'
    assert said == f"<think>\nLook.\n</think>\n\nWait.{call}<|stop|>"


def test_thinking_that_the_prompt_opens_is_not_opened_again():
    opens = template("no reasoning").replace("assistant<|role|>", "assistant<|role|><think>\n")
    response = {"choices": [{"message": assistant("\n\nSix.", reasoning="Easy.\n")}]}
    [(asked, said)] = texts(answered(response), source(opens))
    assert (asked + said).endswith("<|role|><think>\nEasy.\n</think>\n\nSix.<|stop|>")


def stopped(reason):
    return {"choices": [completion()["choices"][0] | {"stop_reason": reason}]}


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (completion("At si", "length"), "At si"),
        (anthropic(part("At si"), stop_reason="max_tokens"), "At si"),
        (RESPONSE | {"output": OUTPUT, "status": "incomplete"}, "At six."),
        (
            {"choices": [{"message": {"reasoning": "Hmm, "}, "finish_reason": "length"}]},
            "<think>Hmm, ",
        ),
        (stopped("\n\n"), "At six.\n\n"),
        (stopped(WORDS.tokenizer.eos_token_id), "At six.</s>"),
        (anthropic(part("At six"), stop_reason="stop_sequence", stop_sequence="!"), "At six!"),
        ('{"at": 6}', '{"at": 6}<|stop|>'),
    ],
)
def test_an_answer_ends_as_the_model_ended_it(response, said):
    assert texts(answered(response)) == [(ASKED, said)]


def test_a_spelled_end_token_neither_ends_an_answer_nor_marks_a_chat_as_rendered():
    [exchange] = Logged(pair("a<|stop|>", "b<|stop|>c")).exchanges()
    tokens = tokens_of(exchange, WORDS, {})
    assert WORDS.text(tokens.answer) == "b<|stop|>c<|stop|>"
    assert WORDS.controls(tokens.prompt + tokens.answer).count("<|stop|>") == 2


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "completion": "At six."},
        {"prompt": ASKED, "response": "At six."},
        {"prompt": ASKED, "output": "At six.</s>"},
        {"request": {"prompt": ASKED}, "response": text_completion({"text": "At six."})},
        {"prompt": ASKED, "echo": True, "response": text_completion({"text": ASKED + "At six."})},
        {"messages": [user(ASKED)], "response": text_completion({"text": "At six."})},
        {
            "request": {"prompt": WORDS.encode(ASKED)},
            "response": [
                text_completion({"text": "At ", "finish_reason": None}),
                text_completion({"text": "six."}),
            ],
        },
    ],
)
def test_a_rendered_prompt_is_not_rendered_again(record):
    assert texts(record) == [(ASKED, "At six.</s>")]


@pytest.mark.parametrize("style", ["metaspace", "legacy"])
def test_a_continuation_gains_no_leading_space(style):
    words = source(style=style)
    [exchange] = Logged({"prompt": "1+1=", "completion": "2."}).exchanges()
    tokens = tokens_of(exchange, words, {})
    assert tokens.prompt + tokens.answer == words.encode("1+1=2.</s>")


def test_each_choice_gets_its_own_prompt():
    response = text_completion(*({"text": f"{at}."} for at in range(4)))
    found = texts({"request": {"prompt": ["a", "b"], "n": 2}, "response": response})
    assert found == [(asked, f"{at}.</s>") for at, asked in enumerate("aabb")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt_token_ids": [1, 2, 3], "token_ids": [4, 5]},
        {"input_ids": "[1, 2, 3]", "output_ids": "[4, 5]"},
        answered({"prompt_token_ids": [1, 2, 3], "choices": [{"token_ids": [4, 5], "text": "x"}]}),
        answered(
            [
                {"prompt_token_ids": [1, 2, 3], "choices": [{"delta": {}, "token_ids": [4]}]},
                {"choices": [{"delta": {}, "token_ids": [5], "finish_reason": "stop"}]},
            ]
        ),
    ],
)
def test_token_ids_are_kept_as_they_are(record):
    [tokens] = [tokens_of(exchange, WORDS, {}) for exchange in Logged(record).exchanges()]
    assert (tokens.prompt, tokens.answer) == ([1, 2, 3], [4, 5])


def test_a_column_names_the_object_to_look_in_or_the_prompt():
    assert texts({"log": {"call": pair()}}, column="log.call") == [(ASKED, SAID)]
    assert texts({"asked": "Tide?", "answer": "At six."}, column="asked") == [(ASKED, SAID)]


IMAGE = {"type": "image_url", "image_url": {"url": "x"}}


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (pair(store=False), "store_false"),
        (pair() | {"response": completion(speculation={"exact": False})}, "inexact"),
        (pair() | {"model_parameters": {"store": False}}, "store_false"),
        (ASKING | {"status": "failure", "response": {}}, "failed"),
        (answered({"status_code": 429, "body": "Slow down"}), "failed"),
        (answered(json.dumps({"error": {"message": "No."}})), "failed"),
        (answered(completion(finish_reason="abort")), "failed"),
        (answered(STREAM[:2]), "failed"),
        (answered([*STREAM, {"error": {"code": 500}}]), "failed"),
        ({"custom_id": "a", "result": {"type": "expired"}}, "failed"),
        (pair("redacted-by-litellm"), "redacted"),
        (answered({"text": "redacted-by-litellm"}), "redacted"),
        (pair([part("What is it?"), IMAGE]), "incomplete_prompt"),
        ({"prompt": "What is it?", "image": "a.png", "answer": "An owl."}, "incomplete_prompt"),
        (pair(previous_response_id="resp_1"), "incomplete_prompt"),
        (ASKING, "no_answer"),
        (pair(said=""), "no_answer"),
        ({"request": {"messages": [user("Tide?"), assistant("At")]}}, "no_answer"),
        ({"request": {"input": "a"}, "response": {"object": "list", "data": [{}]}}, "no_answer"),
        ({"request_id": "a", "messages": "{}", "response": "{}"}, "no_answer"),
        (pair("a" * 5000), "too_long"),
        (pair(said="a" * 5000), "too_long"),
        (pair("a" * 100, "a" * 100), "too_long"),
    ],
)
def test_a_request_with_nothing_to_learn_is_skipped_for_its_reason(record, reason):
    with pytest.raises(Skip) as skip:
        texts(record)
    assert skip.value.reason == reason


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ("Tide?", "expected an object"),
        ({"level": "info"}, "no field holds a prompt"),
        ({"response": completion()}, "no request"),
        (answered({"candidates": []}), "no choices, content or output"),
        (answered({"choices": [3]}), "wrong type"),
        (answered("data: {broken"), "not JSON"),
        ({"prompt_token_ids": [1, 999], "token_ids": [1, 2]}, "not among the"),
        ({"prompt_token_ids": [1], "token_ids": [1.5]}, "list of token ids"),
        (pair() | {"timestamp": "03/04/2026"}, "'timestamp' is not a time"),
        (pair() | {"timestamp": "46091.5"}, "'timestamp' is not a time"),
        (pair() | {"request": '{"messages": ['}, "'request' is not a JSON object"),
        (pair(said="a\udc80"), "Unicode"),
    ],
)
def test_a_bad_record_names_its_cause(record, cause):
    with pytest.raises(BadRecord, match=cause):
        texts(record)


@pytest.mark.parametrize(
    "stamp",
    [
        {"startTime": 1772366400.0},
        {"timestamp": 1772366400000},
        {"ts": "1772366400000000000"},
        {"startTime": "2026-03-01 12:00:00"},
        {"created": 0, "time": "2026-03-01T13:00:00+01:00"},
    ],
)
def test_a_time_is_read_in_any_common_unit(stamp):
    assert Logged(pair() | stamp).exchanges()[0].created == 1772366400


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@settings(max_examples=300)
@given(
    st.sampled_from([*PLAIN.values(), *map(answered, CALLING.values())]),
    st.sampled_from([None, True, -1, 1e999, "", "x", "{", [], [None], [[]], ["x"], {}, {"a": 1}]),
    st.data(),
)
def test_no_value_in_any_field_crashes_the_reader(record, value, data):
    record = json.loads(json.dumps(record))
    holder, key = data.draw(st.sampled_from([*_places(record)]))
    holder[key] = value
    with suppress(BadRecord, Skip):
        assert all(asked and said for asked, said in texts(record))


@pytest.mark.parametrize(
    "off",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"thinking": {"type": "disabled"}},
    ],
)
def test_a_request_that_turned_thinking_off_has_the_prompt_that_it_was_served_with(off):
    words = source(template() + "{{ '!' if add_generation_prompt and enable_thinking is false }}")
    [(prompt, _)] = texts(answered(completion(), **off), words)
    assert (prompt, texts(answered(completion()), words)) == (f"{ASKED}!", [(ASKED, SAID)])
    [plain] = Logged(answered(completion())).exchanges()
    assert words.text(tokens_of(plain, words, {"enable_thinking": False}).prompt) == prompt
