"""What a grammar may cost the server, and what its refusal says."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
import torch
from llguidance import LLMatcher, LLParserLimits
from llguidance.hf import from_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from draftloop.drafters.tree import Tree
from draftloop.engine import grammar
from draftloop.engine.grammar import Grammars
from draftloop.engine.grammar_sandbox import OutOfTime, Refusal, Sandbox
from draftloop.errors import RequestError
from draftloop.serve import structured
from draftloop.serve.structured import Compiler, Demand, json_rule
from tests import tiny

SLOW = json_rule({"patternProperties": {f"^a{n}$": {} for n in range(5000)}})
LARGE = json_rule(
    {
        "$ref": "#/$defs/0",
        "$defs": {"30": {"const": "a" * 10_000}}
        | {
            str(n): {"anyOf": [{"type": "string", "$ref": f"#/$defs/{n + 1}"}] * 2}
            for n in range(30)
        },
    }
)


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return json_rule({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})


@pytest.fixture(scope="module")
def source():
    """Its tokenizer has merges, so that there is more than one way to spell a text."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    texts = [json.dumps({x.split()[0]: x, "owl": [1, "é"]}) for x in tiny.sentences(200)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator(texts, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    shape = SimpleNamespace(vocab=len(tokenizer) + 3)
    return SimpleNamespace(tokenizer=tokenizer, end_tokens={tokenizer.eos_token_id}, shape=shape)


@pytest.fixture(scope="module")
def grammars(source):
    return Grammars(source)


@pytest.fixture(scope="module")
def compiler(grammars):
    with closing(Compiler(grammars)) as compiler:
        yield compiler


@pytest.fixture
def tried(monkeypatch):
    """The first rule of each test compile."""
    rules, run = [], Sandbox.run
    monkeypatch.setattr(Sandbox, "run", lambda *args: rules.append(args[2][0]) or run(*args))
    return rules


def compiled(compiler, rule, **options):
    return asyncio.run(compiler.compile([Demand("field", rule)], **options))[0]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [(SLOW, "over 0.8 s"), (LARGE, "over 64 MiB"), (chain(6000), "too deep")],
    ids=["slow", "large", "deep"],
)
def test_a_costly_grammar_is_never_compiled_in_the_server(compiler, monkeypatch, rule, cause):
    with monkeypatch.context() as patch, pytest.raises(RequestError, match=cause):
        patch.delattr(Grammars, "compile")
        compiled(compiler, rule)
    assert compiled(compiler, chain(20)).accepts("null")


def test_an_easy_grammar_does_not_wait_for_slow_ones(compiler, tried):
    async def ask():
        slow = [asyncio.create_task(compiler.compile([Demand("a", SLOW)], "a")) for _ in range(9)]
        await asyncio.sleep(0)
        await compiler.compile([Demand("b", '"other scope"')], "b")
        assert tried.index('"other scope"') <= 2
        await compiler.compile([Demand("a", '"same scope"')], "a")
        assert sum(task.done() for task in slow) < 5
        for task in slow:
            task.cancel()
        await asyncio.gather(*slow, return_exceptions=True)

    asyncio.run(ask())


def test_time_in_which_a_test_compile_does_not_run_is_not_counted(grammars):
    with closing(Sandbox(0.1)) as sandbox:
        with pytest.raises(OutOfTime):
            sandbox.run(grammars.vocabulary(), [SLOW])
        sandbox.seconds = 0.5
        rule = json_rule({"properties": {f"p{n}": {"type": "string"} for n in range(300)}})

        async def ask():
            group = sandbox._child.pid
            asked = asyncio.create_task(
                asyncio.to_thread(sandbox.run, grammars.vocabulary(), [rule])
            )
            await asyncio.sleep(0.01)
            os.killpg(group, signal.SIGSTOP)
            await asyncio.sleep(0.7)
            os.killpg(group, signal.SIGCONT)
            return await asked

        assert asyncio.run(ask())


def test_a_child_that_was_killed_is_replaced_and_close_leaves_none(grammars):
    with closing(Sandbox(1)) as sandbox:
        sandbox.run(grammars.vocabulary(), ['"a"'])
        os.killpg(sandbox._child.pid, signal.SIGKILL)
        with pytest.raises(Refusal) as refusal:
            sandbox.run(grammars.vocabulary(), ['"a"', "/(/"])
        assert refusal.value.args == ("unclosed group, in the pattern (", 1)
        child = psutil.Process(sandbox._child.pid)
        assert not any("torch" in mapped.path for mapped in child.memory_maps())
    assert not child.is_running()


def test_the_child_ends_when_its_parent_is_killed():
    program = """
import os
from draftloop.engine.grammar_sandbox import Sandbox, Vocabulary
sandbox = Sandbox(1)
print(sandbox.run(Vocabulary([bytes([n]) for n in range(128)], [0], 0), ['"a"']), flush=True)
os.kill(os.getpid(), 9)
"""
    # The child has the same stdout, which therefore closes only when both have ended.
    ended = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, timeout=120)
    assert (ended.returncode, ended.stdout) == (-9, b"['\"a\"']\n")


def test_the_cache_is_per_scope_bounded_in_bytes_and_can_be_cleared(compiler, tried, monkeypatch):
    def is_cached(rule, scope):
        tried.clear()
        compiled(compiler, rule, scope=scope)
        return not tried

    assert [is_cached('"pin"', scope) for scope in "aab"] == [False, True, False]
    compiler.clear()
    assert [is_cached('"pin"', "a") for _ in range(2)] == [False, True]
    monkeypatch.setattr(structured, "CACHE_BYTES", 10_000)
    assert not is_cached(json_rule({"description": "a" * 6000}), "a")
    assert not is_cached('"pin"', "a")


def test_many_answers_to_a_large_grammar_are_refused(compiler):
    rule = json_rule({"description": "a" * 200_000})
    assert compiled(compiler, rule, copies=128)
    with pytest.raises(RequestError, match="lower n"):
        compiled(compiler, rule, copies=512)


def error_in_an_answer(source, compiled):
    answer, seeded = compiled.copy(), torch.Generator().manual_seed(0)
    for _ in range(1500):
        answer.mask(logits := torch.rand(source.shape.vocab, generator=seeded))
        if answer.error:
            break
        answer.advance(int(logits.argmax()))
    return answer.error


def test_a_grammar_that_fails_in_one_answer_says_why_and_is_whole_for_the_next(
    source, compiler, monkeypatch
):
    monkeypatch.setattr("llguidance.LLParserLimits", partial(LLParserLimits, max_lexer_states=99))
    rule = "/[a-z]{500}|a/"
    assert "too many ways to match" in error_in_an_answer(source, compiled(compiler, rule))
    assert compiled(compiler, rule).accepts("a")


def test_a_lexer_that_keeps_growing_fails_every_answer_that_shares_it(
    source, compiler, monkeypatch
):
    monkeypatch.setattr(grammar, "GROWTH_MIB", 1)
    sizes = (SimpleNamespace(rss=n * 50_000) for n in count())  # freed memory would hide growth
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: next(sizes))
    shared = compiled(compiler, "/[a-z]{2000}/")
    sibling = shared.copy()
    assert "over 1 MiB" in error_in_an_answer(source, shared)
    assert sibling.error and not compiled(compiler, "/[a-z]{2000}/").error


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (json_rule({"pattern": "^(?!0)[0-9]$"}), "look-around, including .* pattern \\^\\(\\?!0"),
        (f"/(?=a){'b' * 2000}/", "look-around"),
        (r"/(a)\1/", r"backreferences are not supported, in the pattern \(a\)\\1\.$"),
        (json_rule({"items": {"uniqueItems": True}}), r'"uniqueItems"\], at #/items\.$'),
        (json_rule({"properties": {"a": {"format": "isbn"}}}), r"isbn, at #/properties/a\.$"),
        (json_rule({"$ref": "#"}), "no text can satisfy it"),
        (json_rule("{"), "not JSON"),
        (json_rule("[]"), "must be a JSON object"),
        (json_rule("[" * 5000), "nested too deep"),
    ],
    ids=range(9),
)
def test_a_refusal_names_its_cause(compiler, rule, words):
    demands = [Demand("other", '"a"'), Demand("field", rule)]
    with pytest.raises(RequestError, match=f"^field: .*{words}"):
        asyncio.run(compiler.compile(demands))


@pytest.mark.parametrize("seed", range(5))
def test_masks_and_forced_tokens_are_those_of_llguidances_own_forcing(source, grammars, seed):
    fields = {
        "the owl": {"enum": ["red cat", "red dog", "é"]},
        "sleeps under": {"type": "string", "maxLength": 4},
        "owl": {"const": [1, "near the cat"]},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    rule = f"%json {json.dumps(schema | {'additionalProperties': False, 'x-guidance': options})}"
    theirs = LLMatcher(from_tokenizer(source.tokenizer, source.shape.vocab), f"start: {rule}")
    ours, seeded, forced = grammars.compile(rule), torch.Generator().manual_seed(seed), 0
    while not theirs.is_stopped():
        assert ours.force(Tree()).tokens == theirs.compute_ff_tokens()[:16]
        forced += bool(theirs.compute_ff_tokens())
        ours.mask(logits := torch.rand(source.shape.vocab, generator=seeded))
        assert logits.isfinite().tolist() == [bool(x) for x in theirs.compute_logit_bias()]
        ours.advance(token := int(logits.argmax()))
        theirs.consume_token(token)
    assert forced > 5 and not ours.error
