import json
import subprocess
import sys

import numpy as np
import pytest

import draftloop
from draftloop.engine.options import Sampling
from draftloop.serve.generation import ChatCompletion
from tests import tiny
from tests.stores import register

HELLO = [{"role": "user", "content": "red cat"}]


@pytest.fixture(scope="module")
def llm(target_folder, checkpoint, tmp_path_factory):
    home, settings = tmp_path_factory.mktemp("home"), {"engine.device": "cpu", "engine.budget": 5}
    return draftloop.LLM(target_folder, checkpoint, home=home, settings=settings)


def test_chat_gives_the_plain_answer_with_drafts(llm, target):
    [plain] = tiny.run(target, [tiny.encode(target, "red cat")], Sampling(max_tokens=50))
    [answer] = llm.chat(HELLO, max_tokens=50)
    assert (answer.tokens, answer.text) == (plain.answer, target.source.decode(plain.answer))
    assert answer.speculation["drafter"] == "eagle3"
    assert answer.speculation["accepted"] > 0
    assert [x.text for x in llm.chat([HELLO, HELLO], max_tokens=50)] == [answer.text] * 2


def test_prompts_are_texts_or_ids_and_answers_come_in_their_order(llm):
    options = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 6, "prompt_logprobs": 0}
    batch = llm.generate(["a long prompt", [5, 6], np.array([7, 8, 9])], **options)
    alone = [x for p in ("a long prompt", [5, 6], [7, 8, 9]) for x in llm.generate(p, **options)]
    assert [x.tokens for x in batch] == [x.tokens for x in alone]
    assert batch[0].tokens != batch[1].tokens
    assert [[e.token for e in x.prompt_logprobs] for x in batch[2:]] == [[6], [6], [8, 9], [8, 9]]


def test_the_default_length_gives_way_to_the_context(llm):
    assert len(llm.generate("a" * 250, ignore_eos=True)[0].tokens) == 6


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(["a", "b" * 300]), "Prompt 1: .*256"),
        (lambda llm: llm.generate("a", top_p=2), "top_p"),
        (lambda llm: llm.generate("a", temprature=1), "temprature"),
        (lambda llm: llm.generate([1.5]), "token ids"),
        (lambda llm: llm.chat("hello"), "messages"),
        (lambda llm: llm.chat([HELLO, []]), "Prompt 1: messages"),
        (lambda llm: llm.chat(HELLO, tools=[len]), "tools: "),
    ],
)
def test_bad_input_is_named_and_the_next_call_works(llm, call, cause):
    with pytest.raises(draftloop.UserError, match=cause):
        call(llm)
    assert llm.generate("a", max_tokens=2, stop="never")[0].finish_reason == "length"


def test_an_interrupted_call_leaves_no_work_behind(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.launcher.runner, "run", interrupt)
        llm.generate(["a"] * 40)
    assert not llm._engine.busy


def test_it_takes_the_champion_and_imports_no_ray(config, route, checkpoint):
    route.promote(register(route, checkpoint))
    program = (
        "import sys, draftloop; assert 'torch' not in sys.modules;"
        f"llm = draftloop.LLM({config.target!r}, home={str(config.home)!r});"
        "print(llm.generate('a', max_tokens=4)[0].speculation['version'], 'ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1", b"False"]


def test_chat_has_the_prompt_that_the_endpoint_gives_the_same_conversation(llm, target):
    parts = [{"type": "text", "text": "red <end>"}]
    body = {
        "messages": [{"role": "developer", "content": "x"}, {"role": "user", "content": parts}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
    }
    [answer] = llm.chat(**body, max_tokens=1)
    served = ChatCompletion.parse(json.dumps(body).encode()).encode(target, tiny.CONTEXT)
    assert [answer.prompt_tokens] == served
    prompt = target.source.decode(answer.prompt_tokens)
    assert prompt.startswith('s:x\n\nYou can call these functions:\n{"name": "f"')
    assert prompt.endswith("\nu:red <end>\na:")


def test_chat_takes_the_templates_options(llm, target, monkeypatch):
    monkeypatch.setattr(llm._source.tokenizer, "chat_template", "{{ note }}" + tiny.TEMPLATE)
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "the "}]
    options = {"chat_template_kwargs": {"note": "!"}, "continue_final_message": True}
    [answer] = llm.chat(turns, max_tokens=1, **options)
    assert target.source.decode(answer.prompt_tokens) == "!u:red\na:the "
