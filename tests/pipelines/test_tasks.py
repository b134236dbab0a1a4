import json

import pytest

from draftloop.chat.prompt import encode_chat
from draftloop.config import DistillConfig, load_config
from draftloop.data.prompts import read_prompts
from draftloop.data.traces import Trace, split_key
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.pipelines.corpus import Task
from draftloop.pipelines.generate import perform
from draftloop.serve.generation import ChatCompletion
from tests import tiny
from tests.serve import ferry


def samples_of(target, folder, records, **settings):
    (path := folder / "a.json").write_text(json.dumps(records))
    config = DistillConfig(max_tokens=8, **settings)
    tasks = [Task.of(x, target.source, config, 256) for x in read_prompts(str(path))]
    tasks = [Task.load(json.loads(json.dumps(task.stored))) for task in tasks]
    performed = perform(tasks, Engine(target, EngineConfig()), Sampling(max_tokens=8), (1,))
    return [sample for _, sample in performed]


def test_answers_are_kept_but_the_target_writes_those_that_are_scored(target, tmp_path):
    records = [{"prompt": text, "output": "mine"} for text in tiny.sentences(12)]
    samples = samples_of(target, tmp_path, records, keep_answers=True, held_out=0.5)
    kept = [*target.source.encode("mine", False), tiny.END]
    outcomes = {
        (split_key(x.text[: x.prompt_length]) > 0.5, x.text[x.prompt_length :] == kept)
        for x in samples
    }
    assert outcomes == {(True, True), (False, False)}


def test_a_follow_up_is_asked_after_the_targets_own_answer(target, tmp_path):
    first, other, second = samples_of(target, tmp_path, [{"turns": ["owl", "why"]}, "cat"])
    said = target.source.decode(first.text[first.prompt_length :])
    turns = [("user", "owl"), ("assistant", said), ("user", "why")]
    expected = encode_chat(target.source, [{"role": r, "content": c} for r, c in turns])
    assert second.text[: second.prompt_length] == expected
    assert other.text[: other.prompt_length] == tiny.encode(target, "cat")


def test_a_record_with_tools_has_the_tokens_that_the_endpoint_gives_it(target, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    body = {
        "messages": [
            {"role": "developer", "content": "x"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "7"},
        ],
        "tools": [
            {"type": "function", "function": {"parameters": {}, "name": "f", "strict": True}}
        ],
    }
    (path := tmp_path / "a.json").write_text(json.dumps(body, indent=1))
    [record] = read_prompts(str(path))
    served = ChatCompletion.parse(path.read_bytes()).encode(target, 999)
    assert [record.encode(target.source, 1, 999)] == served


def tasks_of(source, folder, records, settings=None):
    (path := folder / "a.json").write_text(json.dumps(records))
    config = load_config([], {"distill.held_out": 1e-9} | (settings or {}))
    prompts = read_prompts(str(path), reading=config.reading)
    tasks = [Task.of(prompt, source, config.distill, 2048) for prompt in prompts]
    return [Task.load(json.loads(json.dumps(task.stored))) for task in tasks]


@pytest.mark.parametrize(
    ("template", "kept"),
    [
        (ferry.TEMPLATE, "<think>Hm.</think>Six.<end>"),
        (ferry.OPENING, "Hm.\n</think>\n\nSix.<end>"),
    ],
    ids=["the model opens it", "the template opens it"],
)
def test_a_kept_answer_keeps_its_thinking(template, kept, tmp_path):
    source = Source(str(ferry.write_rambler(tmp_path / "model", template)))
    turns = [ferry.USER, {"role": "assistant", "reasoning": "Hm.", "content": "Six."}]
    [task] = tasks_of(source, tmp_path, [{"messages": turns}], {"distill.keep_answers": True})
    assert source.decode(task.kept, skip_special_tokens=False) == kept


def test_prompts_and_follow_ups_get_their_records_variables_and_then_the_settings(tmp_path):
    source = Source(str(ferry.write_rambler(tmp_path / "model", ferry.TEMPLATE)))
    records = [{"turns": ["a", "b"]}, {"turns": ["a", "b"], "reasoning_effort": "low"}]
    off = {"reading.chat_template_kwargs.enable_thinking": False}
    quiet, thinking = tasks_of(source, tmp_path, records, off)
    said = source.encode("<think>\nHm.\n</think>\n\nSix.", False)
    for task, ending in (quiet, "|assistant:<think></think>"), (thinking, "|assistant:"):
        later = task.followed(Trace(task.prompt + said, len(task.prompt), "{}", "default"), source)
        assert all(source.decode(x.prompt).endswith(ending) for x in (task, later))
    assert later.messages[1] == {"role": "assistant", "content": "Six.", "reasoning_content": "Hm."}
    with pytest.raises(UserError, match="chat_template_kwargs: 'messages'"):
        tasks_of(source, tmp_path, [{"prompt": "a", "chat_template_kwargs": {"messages": 1}}])
