"""A model with Harmony's control tokens, as gpt-oss has them."""

import pytest
from transformers import AutoTokenizer

from draftloop.chat.answers import AnswerFormat
from draftloop.chat.harmony import MARKERS, HarmonyReader
from draftloop.chat.parts import joined
from draftloop.chat.tool_calls import Callables
from tests.scripted import in_process, write_scripted
from tests.serve import ferry as f
from tests.serve.ferry import CHAT, MESSAGES, RESPONSES, TOOLS, USER, asking, events

NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Secret thought."
FINAL = "<|channel|>final<|message|>Hello."
CALL = f"<|channel|>commentary to=functions.ferry <|constrain|>json<|message|>{f.ARGUMENTS}"
# A script cannot have a token twice, so its later headers are within one piece.
SCRIPT = ["<|channel|>", "analysis", "<|message|>", "Secret", " thought.", "<|end|>", "<|start|>"]
SCRIPT += ["assistant<|channel|>commentary<|message|>Hel", "lo.", NEXT + CALL, "<|call|>"]
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": f.SCHEMA}}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("harmony"), SCRIPT, MARKERS)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with in_process(folder, tmp_path_factory.mktemp("home")) as client:
        yield client


def chat(client, **fields):
    return client.post(CHAT, json=asking(CHAT, **fields)).raise_for_status().json()


SECRET, HELLO = ("thinking", "Secret thought."), ("text", "Hello.")
CALLED = "call", f.ARGUMENTS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{NEXT}{FINAL}<|return|>", [SECRET, HELLO]),
        (f"{THOUGHT}{FINAL}", [SECRET, HELLO]),
        (f"{THOUGHT}{NEXT}{CALL}", [SECRET, CALLED]),
        (
            f" to=functions.ferry<|channel|>commentary json<|message|>{f.ARGUMENTS}<|call|>",
            [CALLED],
        ),
        (f"{CALL[:-1]}{NEXT}{THOUGHT}", [("text", f.ARGUMENTS[:-1]), SECRET]),
        (CALL.replace("ferry", "other"), [("text", f.ARGUMENTS)]),
        (f"{THOUGHT}{NEXT}<|channel|>comment", [SECRET]),
        ("Hello.", [HELLO]),
    ],
)
def test_channels_are_read_however_the_text_is_cut(text, expected):
    for size in *range(1, 13), 999:
        reader, starts = HarmonyReader(Callables({"ferry": {}})), range(0, len(text), size)
        parts = (x for at in starts for x in reader.push(text[at : at + size], at == starts[-1]))
        assert [part[:2] for part in joined(parts)] == expected


def test_thinking_text_and_a_call_come_apart_whole_and_streamed(client):
    reply = chat(client, tools=TOOLS[CHAT], reasoning_effort="low")
    [choice] = reply["choices"]
    said, [call] = choice["message"], choice["message"]["tool_calls"]
    assert (said["reasoning"], said["content"]) == ("Secret thought.", "Hello.")
    assert call["function"] == {"name": "ferry", "arguments": f.ARGUMENTS}
    assert choice["finish_reason"] == "tool_calls"
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 2

    body = asking(CHAT, tools=TOOLS[CHAT], stream=True, include_reasoning=False)
    deltas = [x["choices"][0]["delta"] for x in events(client.post(CHAT, json=body))]
    assert "".join(x.get("content") or "" for x in deltas) == "Hello."
    assert "Secret" not in str(deltas)


def test_a_continued_turn_is_streamed_as_text_from_its_first_token(client):
    turns = [USER, {"role": "assistant", "content": "Secret"}]
    body = asking(CHAT, turns, 1, continue_final_message=True, return_token_ids=True)
    prompt = client.post(CHAT, json=body).json()["prompt_token_ids"]
    form = AnswerFormat(client.endpoint.source)
    reader = form.reader(form.start(prompt, "Secret", False), Callables({}), False, True)
    assert [part[:2] for part in reader.push("Hello.", finished=False)] == [HELLO]


def test_structured_output_begins_at_once(client):
    said = chat(client, **JSON)["choices"][0]["message"]
    assert (said["reasoning"], said["content"]) == (None, f.ARGUMENTS)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"reasoning_effort": "none"}, "reasoning_effort"),
        (CHAT, {"reasoning_effort": "high", **JSON}, "reasoning_effort"),
        (CHAT, {"thinking_token_budget": 0}, "thinking_token_budget"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        (RESPONSES, {"reasoning": {"effort": "minimal"}}, "reasoning.effort"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "thinking"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
        (MESSAGES, {"output_config": {"effort": "max"}}, "output_config.effort"),
    ],
)
def test_what_the_model_cannot_honour_is_refused_by_name(client, path, fields, named):
    reply = client.post(path, json=asking(path, **fields))
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"].partition(":")[0]
