"""What every native architecture promises, on a tiny random checkpoint of each."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from draftloop.check.drafters import Knowing, Useless
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.models.architectures import ARCHITECTURES
from tests import tiny
from tests.models.families import HYBRIDS, NATIVE

PROMPTS = [[*range(10, 90)], [*range(10, 50), 7], [3]]
# The penalty keeps a random model from repeating one token, which would hide a misplaced key.
GREEDY = tiny.greedy(12, logprobs=2, prompt_logprobs=0, repetition_penalty=2)
SEEDED = tiny.greedy(40, logprobs=2, temperature=1.5, seed=1)
EXACT = [name for name, settings in NATIVE.items() if settings.get("dtype") != torch.float32]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Gives a family's target, and the folder of the same model for transformers."""
    folders = {}

    def load(name, **settings):
        if name not in folders:
            folder = tmp_path_factory.mktemp("family")
            folders[name] = tiny.write_target(folder, num_hidden_layers=2, **NATIVE[name])
        return tiny.load(folders[name], **settings), folders[name]

    return load


def bits(requests):
    return [(request.text, request.logprobs, request.prompt_logprobs) for request in requests]


def alone(target, prompts, sampling):
    return tiny.run(target, prompts, sampling, max_requests=1, prefix_gib=0)


@torch.no_grad()
def assert_agrees_with_transformers(target, folder):
    """Greedy tokens and logprobs, with trees in a chunked batch."""
    sees = target.source.architecture == "idefics3"
    loader = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    theirs = loader.from_pretrained(folder, dtype=torch.float32)
    knowing = Knowing(target, [request.text for request in tiny.run(target, PROMPTS, GREEDY)])
    for request in tiny.run(target, PROMPTS, GREEDY, knowing, budget=8, prefill_rows=25):
        text = request.text
        logits = theirs(torch.tensor([text[:-1]])).logits[0]
        expected = logits.log_softmax(1)[range(len(logits)), text[1:]]
        found = torch.tensor([x.logprob for x in request.prompt_logprobs + request.logprobs])
        torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)
        for at in range(request.prompt_length, len(text)):
            row, seen = logits[at - 1], text[:at]
            row[seen] = torch.where(row[seen] > 0, row[seen] / 2, row[seen] * 2)
            assert row.max() - row[text[at]] <= 1e-3
        assert max(request.accepted) > 1


def test_every_architecture_is_under_contract():
    assert {settings.get("kind", "llama") for settings in NATIVE.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("name", NATIVE)
def test_it_gives_the_tokens_and_logprobs_of_transformers(load, name, tuned):
    target, folder = load(name, tuned=tuned)
    fast = tuned and name in EXACT
    assert (target.source.native, target.kernels.name == "cpu") == (True, fast)
    assert target.decoder.exact == fast
    assert name in HYBRIDS or all(layer.stack for layer in target.decoder.layers) == fast
    assert_agrees_with_transformers(target, folder)


@pytest.mark.parametrize("name", EXACT)
def test_no_draft_tree_batch_or_chunk_changes_a_bit(load, name):
    assert_drafts_change_no_bit(load(name)[0])


def assert_drafts_change_no_bit(target):
    assert target.decoder.exact
    for sampling in GREEDY, SEEDED:
        plain = alone(target, PROMPTS, sampling)
        knowing = Knowing(target, [request.text for request in plain])
        right = tiny.run(target, PROMPTS, sampling, knowing, budget=8, prefill_rows=7)
        wrong = tiny.run(target, PROMPTS, sampling, Useless(target), budget=9)
        assert bits(right) == bits(wrong) == bits(plain)
        assert all(max(request.accepted) > 1 for request in right)
        assert all(request.drafted for request in wrong)


@pytest.mark.parametrize("name", EXACT)
def test_a_prefix_that_drafts_wrote_is_reused_and_changes_no_bit(load, name):
    target, _ = load(name)
    [plain] = alone(target, PROMPTS[1:2], SEEDED)
    engine, knowing = Engine(target, EngineConfig(budget=8)), Knowing(target, [plain.text])
    tiny.finish(engine, PROMPTS[1], SEEDED, knowing)
    follow_up = tiny.finish(engine, plain.text, tiny.greedy(4, logprobs=2), knowing)
    assert follow_up.reused > plain.prompt_length
    assert bits([follow_up]) == bits(alone(target, [plain.text], follow_up.sampling))


class CountingStarts(Knowing):
    """A request that was pre-empted starts again with a new state."""

    starts = 0

    def new_state(self, origin):
        self.starts += 1
        return super().new_state(origin)


@pytest.mark.parametrize("name", EXACT)
def test_pre_emption_changes_no_bit(load, name):
    target, _ = load(name)
    prompts = [[1, 2, 3], [4, 5]]
    plain = alone(target, prompts, SEEDED)
    drafter = CountingStarts(target, [request.text for request in plain])
    tight = {"kv_gib": tiny.gib(target, 4), "prefix_gib": 0}  # each request grows to three pages
    assert bits(tiny.run(target, prompts, SEEDED, drafter, budget=4, **tight)) == bits(plain)
    assert drafter.starts > len(prompts)
