"""An answer is what vLLM would give, and no field that could change it is ignored."""

import json

import pytest
from transformers import LlamaTokenizer

from draftloop.errors import UserError
from tests import tiny
from tests.scripted import in_process, write_scripted

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASKS = {CHAT: {"messages": [{"role": "user", "content": "red cat"}]}, TEXT: {"prompt": "red cat"}}
TOOLS = [{"type": "function", "function": {"name": "ferry"}}]
SCRIPT = ["Calm seas.", "<|pause|>", " Sail", "[TOOL_CALLS]", "ferry", "[ARGS]", '{"dock": 2}']


@pytest.fixture(scope="module")
def random(target_folder, tmp_path_factory):
    with in_process(target_folder, tmp_path_factory.mktemp("home")) as client:
        yield client


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), SCRIPT, SCRIPT[1::2])
    with in_process(folder, tmp_path_factory.mktemp("home")) as client:
        yield client


def answer(client, path, **options):
    return client.post(path, json=ASKS[path] | options).raise_for_status().json()


def text(client, path, **options):
    [choice] = answer(client, path, **options)["choices"]
    return choice["text"] if path == TEXT else choice["message"]["content"]


def streamed(client, **options):
    events = client.post(TEXT, json=ASKS[TEXT] | options | {"stream": True}).text.split("\n\n")
    return [json.loads(event.removeprefix("data: "))["choices"][0] for event in events[:-2]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "<|pause|>"}, "Calm seas."),
        ({"stop": "<|pause|>", "skip_special_tokens": False}, "Calm seas."),
        ({"stop": ["seas.<|pause|> S"]}, "Calm "),
        ({"stop": ["seas.<|pause|> Row"]}, "Calm seas. Sail"),
        ({"stop": ". Sail"}, "Calm seas"),
        ({"stop": "<|pause|>", "min_tokens": 2}, "Calm seas. Sail"),
        ({"skip_special_tokens": False}, "Calm seas.<|pause|> Sail"),
    ],
)
def test_stop_strings_see_special_tokens_that_the_text_leaves_out(scripted, options, expected):
    options = options | {"max_tokens": 3, "temperature": 0}
    assert text(scripted, CHAT, **options) == text(scripted, TEXT, **options) == expected
    assert "".join(chunk["text"] for chunk in streamed(scripted, **options)) == expected


def test_a_call_that_is_marked_with_special_tokens_is_read(scripted):
    [choice] = answer(scripted, CHAT, tools=TOOLS, temperature=0)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "ferry", "arguments": '{"dock": 2}'}
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "Calm seas. Sail",
        "tool_calls",
    )
    assert text(scripted, CHAT, tools=TOOLS, temperature=0, max_tokens=4) == "Calm seas. Sail"


def test_a_stop_string_does_not_match_inside_a_marker_of_a_call(scripted):
    [choice] = answer(scripted, CHAT, tools=TOOLS, temperature=0, stop=["_", "Sail!"])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (
        "Calm seas. Sail",
        "tool_calls",
    )


def test_json_that_was_asked_for_is_content_even_if_it_names_a_tool(scripted):
    schema = {"json_schema": {"schema": {"const": {"name": "ferry"}}}, "type": "json_schema"}
    brace = {scripted.endpoint.source.encode("{", False)[0]: 100}
    content = text(scripted, CHAT, tools=TOOLS, response_format=schema, logit_bias=brace)
    assert json.loads(content) == {"name": "ferry"}


def test_a_tools_schema_is_only_shown_unless_it_must_be_enforced(scripted):
    tools = [{"type": "function", "function": {"name": "ferry", "parameters": {"type": "dict"}}}]
    assert answer(scripted, CHAT, tools=tools, temperature=0)["choices"][0]["message"]["tool_calls"]


def test_echoed_token_ids_spell_special_tokens_on_request(scripted):
    prompt = scripted.endpoint.source.encode("a<|pause|>b", False)
    options = {"echo": True, "logprobs": 0, "max_tokens": 0, "skip_special_tokens": False}
    [choice] = answer(scripted, TEXT, prompt=prompt, **options)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a<|pause|>b", [0, 1, 10])


def shipping(folder, **settings):
    path = tiny.write_target(folder, num_hidden_layers=2) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def test_options_that_a_request_leaves_out_come_from_the_model(tmp_path):
    shipped = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.4}
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "repetition_penalty": 1}
    folder = shipping(tmp_path / "model", **shipped, do_sample=True, max_new_tokens=9)
    fixed = {"seed": 2, "ignore_eos": True}
    with in_process(folder, tmp_path) as client:
        for path in CHAT, TEXT:
            own, named = (text(client, path, **fixed, **x) for x in ({"top_p": None}, shipped))
            assert own == named != text(client, path, **fixed, **neutral)
            assert answer(client, path, **fixed)["usage"]["completion_tokens"] == 9
            assert answer(client, path, max_tokens=12, **fixed)["usage"]["completion_tokens"] == 12
        crowded = answer(client, TEXT, prompt=[1] * (tiny.CONTEXT - 2), **fixed)
        assert crowded["usage"]["completion_tokens"] == 2
        plain = text(client, TEXT, max_tokens=16, **fixed, **neutral)
    with in_process(folder, tmp_path, **{"serve.generation_config": False}) as client:
        assert text(client, TEXT, **fixed) == plain


def test_a_models_impossible_default_is_named_at_the_start(tmp_path):
    folder = shipping(tmp_path / "model", top_p=7, do_sample=True)
    with pytest.raises(UserError, match=r"generation_config\.json"), in_process(folder, tmp_path):
        pass


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_top_p_of_zero_is_greedy(random, path):
    assert text(random, path, top_p=0, max_tokens=12) == text(
        random, path, temperature=0, max_completion_tokens=12
    )


@pytest.mark.parametrize("prompt", ["owl", [5] * tiny.CONTEXT], ids=["text", "a whole context"])
def test_a_prompt_is_scored_without_an_answer(random, prompt):
    options = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    reply = answer(random, TEXT, **options)
    [choice] = reply["choices"]
    assert (reply["usage"]["completion_tokens"], choice["finish_reason"]) == (0, "length")
    assert {len(values) for values in choice["logprobs"].values()} == {len(prompt)}
    assert streamed(random, **options) == [choice]
    [longer] = answer(random, TEXT, **options | {"prompt": prompt[:3], "max_tokens": 1})["choices"]
    scores = choice["logprobs"]["token_logprobs"][1:3]
    assert scores == pytest.approx(longer["logprobs"]["token_logprobs"][1:3], abs=1e-4)


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize(
    "option",
    [
        {"thinking_token_budget": -2},
        {"include_reasoning": "no"},
        {"logprob_token_ids": [3]},
        {"repetition_detection": {"max_pattern_size": 3, "min_count": 2}},
        {"watermarking": True},
        {"vllm_xargs": {"a": 1}},
        {"kv_transfer_params": {"do_remote_prefill": True}},
        {"return_prompt_text": True},
        {"moderation": {"model": "m"}},
        {"truncate_prompt_tokens": 2},
        {"bad_words": ["cat"]},
        {"reasoning_effort": "utmost"},
        {"cache_salt": ""},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(random, path, option):
    reply = random.post(path, json=ASKS[path] | option)
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, [*option])


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, ASKS[CHAT] | ASKS[TEXT], "prompt"),
        (TEXT, ASKS[CHAT] | ASKS[TEXT], "messages"),
        (
            CHAT,
            ASKS[CHAT] | {"tools": TOOLS, "tool_choice": "required", "guided_regex": "a"},
            "guided_regex",
        ),
        ("/tokenize", ASKS[CHAT] | {"add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", ASKS[TEXT] | {"tools": TOOLS}, "prompt"),
    ],
)
def test_fields_that_cannot_both_be_honoured_are_refused(random, path, body, field):
    reply = random.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_fields_that_ask_for_nothing_change_nothing(random, path):
    idle = {"thinking_token_budget": -1, "include_reasoning": True, "vllm_xargs": {}, "priority": 0}
    idle |= {"reasoning_effort": "none", "prompt_cache_key": "k", "service_tier": "auto"}
    fixed = {"seed": 1, "max_tokens": 6}
    assert text(random, path, **fixed, **idle) == text(random, path, **fixed)


def test_offsets_point_at_their_tokens_with_a_tokenizer_that_adds_a_space(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "x", "y", "z", "▁x", "▁y", "▁z"]
    tokenizer = LlamaTokenizer(
        vocab={piece: at for at, piece in enumerate(pieces)},
        merges=[("▁", letter) for letter in "xyz"],
        add_bos_token=True,
    )
    folder = write_scripted(tmp_path / "model", ["▁z"], tokenizer=tokenizer)
    options = {"echo": True, "logprobs": 0, "temperature": 0, "max_tokens": 1}
    with in_process(folder, tmp_path) as client:
        for prompt, echoed, offsets in (
            ("x y", "x y z", [0, 0, 1, 3]),
            ([1, 7, 8], "x y z", [0, 0, 1, 3]),
            ("x</s>y", "x</s>y z", [0, 0, 1, 5, 6]),
        ):
            [choice] = answer(client, TEXT, prompt=prompt, **options)["choices"]
            assert (choice["text"], choice["logprobs"]["text_offset"]) == (echoed, offsets)


def test_offsets_are_the_same_in_a_stream_that_holds_text_back(scripted, monkeypatch):
    monkeypatch.setitem(vars(scripted.endpoint.config.serve), "chunk_seconds", 0)
    options = {"logprobs": 0, "temperature": 0, "max_tokens": 3, "stop": "seas. Row"}
    offsets = [at for x in streamed(scripted, **options) for at in x["logprobs"]["text_offset"]]
    assert offsets == [7, 17, 17]
    assert answer(scripted, TEXT, **options)["choices"][0]["logprobs"]["text_offset"] == offsets
