"""A small file in each common layout. `test_prompts.py` reads real ones, where they are at hand."""

import json

import pytest

from draftloop.data.prompts import read_prompts

QUESTION, ANSWER = "Why do owls hunt at night?", "Their prey is awake then."
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": ANSWER}
PARTS = [
    {"type": "text", "text": QUESTION},
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
]
CALL = {"id": "a", "type": "function", "function": {"name": "look_up", "arguments": '{"q": "owl"}'}}
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
RECORDS = {
    "alpaca.json": {"instruction": QUESTION, "input": "", "output": ANSWER},
    "mt_bench.jsonl": {"question_id": 1, "category": "stem", "turns": [QUESTION, "And bats?"]},
    "openai_batch.jsonl": {
        "custom_id": "first",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "acme/tiny", "messages": [SYSTEM, USER], "max_completion_tokens": 9},
    },
    "openai_chat.jsonl": {"messages": [SYSTEM, USER, ASSISTANT]},
    "openai_content_parts.jsonl": {"messages": [{"role": "user", "content": PARTS}]},
    "openai_tool_calls.jsonl": {
        "messages": [SYSTEM, USER, {"role": "assistant", "tool_calls": [CALL]}],
        "tools": [TOOL],
    },
    "prompts.csv": {"act": "A naturalist, retired", "prompt": QUESTION},
    "sharegpt.json": {
        "id": "first",
        "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}],
    },
}
ANSWERED = "alpaca.json", "openai_chat.jsonl", "openai_tool_calls.jsonl", "sharegpt.json"


@pytest.mark.parametrize("name", RECORDS)
def test_a_file_in_a_common_layout_is_read_whole(tmp_path, name):
    record, path = RECORDS[name], tmp_path / name
    rows = [record, *[record.values()] * 3]
    texts = {
        ".json": json.dumps([record] * 3, indent=2),
        ".jsonl": f"{json.dumps(record)}\n" * 3,
        ".csv": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows),
    }
    path.write_text(texts[path.suffix])
    found = list(read_prompts(str(path)))
    assert len(found) == 3
    for prompt in found:
        assert prompt.messages[-1] == USER
        assert bool(prompt.answer) == (name in ANSWERED)
        assert len(prompt.follow_ups) == (name == "mt_bench.jsonl")
        assert bool(prompt.tools) == ("tool" in name)
        assert prompt.left_out == ("parts" in name)
