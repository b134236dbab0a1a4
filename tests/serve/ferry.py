"""A model that thinks, calls a tool and answers its result, and that talk in each API's words."""

import json

from transformers import AutoTokenizer

from tests import tiny
from tests.scripted import write_scripted

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
QUESTION, THOUGHT, TEXT = "When does it leave?", "The board knows.", "One moment."
ARGUMENTS, RESULT, ANSWER = '{"dock": 2}', "09:00", "It leaves at nine."
THINKING = ["\nThe board", " knows.\n"]
CALL = ['\n<tool_call>\n{"name": "ferry", "arguments": {"do', 'ck": 2', "}}\n</tool_call>"]
SCRIPT = ["<think>", *THINKING, "</think>", "\n\nOne", " moment.", *CALL]
SCHEMA = {"type": "object", "properties": {"dock": {"enum": [2]}}, "required": ["dock"]}
SCHEMA |= {"additionalProperties": False}
FUNCTION = {"name": "ferry", "description": "Departures.", "parameters": SCHEMA}
USER = {"role": "user", "content": QUESTION}

TURNS = (
    "{% if tools %}{{ tools | tojson }}\n{% endif %}{{ note }}{{ reasoning_effort }}"
    "{% for m in messages %}|{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}"
)
# Like Qwen3's, it turns the thinking off by closing it.
TEMPLATE = TURNS + (
    "{% if add_generation_prompt %}|assistant:{% if messages[-1].role == 'tool' %}(informed)"
    "{% elif enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# Like DeepSeek-R1's, it always opens the thinking.
OPENING = TURNS + "{% if add_generation_prompt %}|assistant:<think>{{ '\n' }}{% endif %}"

TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "ferry", "description": "Departures.", "input_schema": SCHEMA}],
}


def asking(path, turns=(USER,), limit=40, **fields):
    """A greedy request's body."""
    names = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
    return dict(zip(names, ([*turns], limit), strict=True)) | {"temperature": 0} | fields


def events(reply):
    """A stream's events. One that has a name must have it as its type."""
    found = []
    for event in reply.raise_for_status().text.split("\n\n")[:-1]:
        *name, data = event.split("\n")
        if data != "data: [DONE]":
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == ([f"event: {found[-1]['type']}"] if "type" in found[-1] else [])
    return found


def write_ferry(folder):
    """Its thinking tags are special tokens."""
    cued = ["(informed)", "It leaves", " at nine."]
    return _with(TEMPLATE, write_scripted(folder, SCRIPT, ["<think>", "</think>"], cued=cued))


def write_rambler(folder, template=OPENING):
    """A model of random weights, which spells its thinking tags in bytes."""
    small = {"num_hidden_layers": 2, "max_position_embeddings": 2048}
    return _with(template, tiny.write_target(folder, **small))


def _with(template, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
