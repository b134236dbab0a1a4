"""Thinking, the chat template's options and token ids, in chat completions."""

import json
import re

import pytest

from draftloop.chat.answers import AnswerFormat
from tests.scripted import in_process
from tests.serve import ferry as f
from tests.serve.ferry import CHAT, TOOLS, USER, asking, events

JSON = {"type": "json_schema", "json_schema": {"schema": f.SCHEMA}}


def chat(client, **fields):
    return client.post(CHAT, json=asking(CHAT, **fields)).raise_for_status().json()


def message(client, **fields):
    return chat(client, **fields)["choices"][0]["message"]


def chunks(client, **fields):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return events(client.post(CHAT, json=asking(CHAT, **fields, **streamed)))


def thought_for(reply):
    return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]


def prompt(client, **fields):
    tokens = chat(client, limit=1, return_token_ids=True, **fields)["prompt_token_ids"]
    fields["messages"] = fields.pop("turns", [USER])
    assert client.post("/tokenize", json=fields).json()["tokens"] == tokens
    return client.endpoint.source.decode(tokens, skip_special_tokens=False)


def test_thinking_comes_apart_from_the_text_and_the_call_and_is_counted(ferry):
    reply = chat(ferry, tools=TOOLS[CHAT])
    [choice] = reply["choices"]
    said, [call] = choice["message"], choice["message"]["tool_calls"]
    assert (said["reasoning"], said["content"]) == (f.THOUGHT, f.TEXT)
    assert call["function"] == {"name": "ferry", "arguments": f.ARGUMENTS}
    assert (choice["finish_reason"], thought_for(reply)) == ("tool_calls", len(f.THINKING))

    *pieces, last = chunks(ferry, tools=TOOLS[CHAT])
    deltas = [piece["choices"][0]["delta"] for piece in pieces]
    first, *rest = (call for delta in deltas for call in delta.get("tool_calls", ()))
    assert "".join(x.get("reasoning", "") for x in deltas) == f.THOUGHT
    assert "".join(x["content"] or "" for x in deltas) == f.TEXT
    assert "".join(x["function"]["arguments"] for x in (first, *rest)) == f.ARGUMENTS
    assert (first["function"]["name"], any("id" in x for x in rest)) == ("ferry", False)
    assert (pieces[-1]["choices"][0]["finish_reason"], thought_for(last)) == ("tool_calls", 2)


def test_thinking_can_be_left_out_of_the_reply_and_is_still_counted(ferry):
    reply = chat(ferry, include_reasoning=False)
    assert (reply["choices"][0]["message"]["reasoning"], thought_for(reply)) == (None, 2)
    assert "board" not in json.dumps(chunks(ferry, include_reasoning=False))


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_is_turned_off_through_the_template(ferry, off):
    assert prompt(ferry, **off).endswith("|assistant:<think></think>")
    reply = chat(ferry, **off)
    assert (reply["choices"][0]["message"]["reasoning"], thought_for(reply)) == (None, 0)


def test_an_effort_reaches_the_template_and_yields_to_the_clients_own_switch(ferry):
    assert re.fullmatch(r"high\|user.*assistant:", prompt(ferry, reasoning_effort="high"))
    both = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    assert message(ferry, **both)["reasoning"] == f.THOUGHT


def test_thinking_is_closed_at_once_where_the_template_cannot_turn_it_off(rambler):
    assert (message(rambler)["content"], bool(message(rambler)["reasoning"])) == ("", True)
    said = message(rambler, reasoning_effort="none")
    assert (said["reasoning"], bool(said["content"])) == (None, True)


def test_a_budget_ends_the_thinking_and_the_answer_goes_on(ferry):
    for budget, thought in (0, None), (1, "The board"), (2, f.THOUGHT), (9, f.THOUGHT):
        reply = chat(ferry, thinking_token_budget=budget, tools=TOOLS[CHAT])
        said = reply["choices"][0]["message"]
        assert (said["reasoning"], said["content"]) == (thought, f.TEXT)
        assert thought_for(reply) == min(budget, 2)


def test_every_token_of_a_character_that_ends_the_thinking_is_counted(rambler):
    owl = rambler.endpoint.source.encode("\N{OWL}", False)
    bias = {token: 100 - 20 * at for at, token in enumerate(owl)}
    options = {"logit_bias": bias, "repetition_penalty": 100, "thinking_token_budget": len(owl)}
    for limit in len(owl), 20:
        reply = chat(rambler, limit=limit, **options)
        assert (reply["choices"][0]["message"]["reasoning"], thought_for(reply)) == ("\N{OWL}", 4)


def test_a_grammar_and_a_demanded_call_begin_after_the_thinking(ferry):
    said = message(ferry, response_format=JSON)
    assert (said["reasoning"], said["content"]) == (f.THOUGHT, f.ARGUMENTS)
    said = message(ferry, limit=80, tools=TOOLS[CHAT], tool_choice="required")
    assert said["reasoning"] == f.THOUGHT
    assert said["tool_calls"][0]["function"]["arguments"] == f.ARGUMENTS


@pytest.mark.parametrize("opens", [True, False], ids=["the template opens", "the model may"])
def test_under_a_budget_and_a_grammar_answers_are_valid_and_equal_plain_decoding(
    rambler, tmp_path, opens
):
    def check(client):
        # The bias leads into the opening tag, with which the grammar shares its first letters.
        bias = dict.fromkeys(client.endpoint.source.encode("<hink>\n", False), 1)
        options = {"guided_regex": "<t[a-c]{3}|x", "thinking_token_budget": 12, "logit_bias": bias}
        options |= {"temperature": 1, "seed": 1, "n": 12, "limit": 60}
        fast = chat(client, **options)
        assert fast["choices"] == chat(client, speculation=False, **options)["choices"]
        assert fast["speculation"]["accepted"] > 0
        for choice in fast["choices"]:
            assert re.fullmatch(options["guided_regex"], choice["message"]["content"])
            assert choice["finish_reason"] == "stop"
        thinkers = sum(bool(choice["message"]["reasoning"]) for choice in fast["choices"])
        assert thought_for(fast) == 12 * thinkers
        return thinkers

    if opens:
        assert check(rambler) == 12
    else:
        with in_process(f.write_rambler(tmp_path / "model", f.TEMPLATE), tmp_path) as client:
            assert 0 < check(client) < 12


def test_a_budget_is_refused_if_the_thinking_has_no_tag_to_end_it(ferry, monkeypatch):
    monkeypatch.setattr(ferry.endpoint._thinking._format, "thinks_without_tags", True)
    reply = ferry.post(CHAT, json=asking(CHAT, thinking_token_budget=5))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "thinking_token_budget")


def test_a_text_completion_keeps_its_thinking_in_the_text(ferry):
    body = {"prompt": "a", "temperature": 0, "max_tokens": 6, "skip_special_tokens": False}
    assert ferry.post("/v1/completions", json=body).json()["choices"][0]["text"] == "".join(
        f.SCRIPT[:6]
    )


def test_an_answer_of_distills_becomes_the_turn_that_a_client_would_send_back(ferry):
    source, reply = ferry.endpoint.source, chat(ferry, limit=6, return_token_ids=True)
    turn = AnswerFormat(source).turn(reply["prompt_token_ids"], reply["choices"][0]["token_ids"])
    assert turn == {"role": "assistant", "content": f.TEXT, "reasoning_content": f.THOUGHT}


@pytest.mark.parametrize(
    "variables",
    [
        {"chat_template": "{{ 1 }}"},
        {"messages": []},
        {"tools": []},
        {"tokenize": True},
        {"eos_token": "x"},
        {"note": "x" * 70_000},
        ["enable_thinking"],
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_a_template_argument_cannot_replace_what_is_the_servers(ferry, variables):
    reply = ferry.post(CHAT, json=asking(CHAT, chat_template_kwargs=variables))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "chat_template_kwargs")


def test_a_template_argument_that_spells_a_control_token_stays_text(ferry):
    options = {"chat_template_kwargs": {"note": "<end>"}}
    assert prompt(ferry, **options).startswith("<end>|user")
    tokens = chat(ferry, return_token_ids=True, **options)["prompt_token_ids"]
    assert tokens.count(ferry.endpoint.source.end_token) == 1


def test_the_last_turn_is_continued_in_its_text_or_in_its_thinking(ferry):
    def begun(text):
        turns = [USER, {"role": "assistant", "content": text}]
        return {"turns": turns, "continue_final_message": True}

    assert prompt(ferry, **begun("It leaves")).endswith("<end>|assistant:It leaves")
    assert message(ferry, **begun("It leaves"))["content"] == " at nine."
    said = message(ferry, tools=TOOLS[CHAT], **begun("<think>\nThe board"))
    assert (said["reasoning"], said["content"]) == (" knows.", f.TEXT)
    assert prompt(ferry, add_generation_prompt=False).endswith(f"{f.QUESTION}<end>")
    for wrong in {"turns": [USER]}, {"add_generation_prompt": True}:
        reply = ferry.post(CHAT, json=asking(CHAT, **begun("It") | wrong))
        assert reply.json()["error"]["param"] == "continue_final_message"


def test_token_ids_are_all_of_the_prompt_and_the_answer_whole_and_streamed(ferry):
    source = ferry.endpoint.source
    written = [*source.tokenizer.convert_tokens_to_ids(f.SCRIPT), source.end_token]
    options = {"return_token_ids": True, "tools": TOOLS[CHAT]}
    whole, (first, *rest, _) = chat(ferry, **options), chunks(ferry, **options)
    assert whole["choices"][0]["token_ids"] == written
    assert [x for chunk in (first, *rest) for x in chunk["choices"][0]["token_ids"]] == written
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    assert "token_ids" not in json.dumps(chat(ferry))

    body = {"prompt": [[1, 2], [3]], "temperature": 0, "return_token_ids": True}
    choices = ferry.post("/v1/completions", json=body).json()["choices"]
    assert [(x["prompt_token_ids"], x["token_ids"]) for x in choices] == [
        (tokens, written) for tokens in body["prompt"]
    ]
