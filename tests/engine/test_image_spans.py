"""Embeddings in place of tokens. `tests/models/test_vision.py` has them come from pictures."""

import pytest
import torch

from draftloop.check.drafters import Knowing
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.models.vision.spans import ImageSpan
from tests import tiny
from tests.engine.graphed import graphed, is_empty

PLACEHOLDER, SHOWN = 258, [*range(100, 130)]
PROMPT = [1, 2, 3, *[PLACEHOLDER] * len(SHOWN), *range(4, 24)]
SAMPLING = tiny.greedy(12, logprobs=2, repetition_penalty=2)


def spans(target, tokens=SHOWN, bidirectional=False):
    return [ImageSpan(3, target.embedding[tokens], bytes(tokens), bidirectional)]


def answer(target, images, drafter=None, sampling=SAMPLING, **settings):
    engine = Engine(target, EngineConfig(**settings))
    return tiny.finish(engine, PROMPT, sampling, drafter, images=images)


def test_the_embeddings_of_tokens_give_the_bits_of_those_tokens(target):
    sampling = tiny.greedy(4, logprobs=2)
    [spelled] = tiny.run(target, [PROMPT[:3] + SHOWN + PROMPT[33:]], sampling)
    assert (
        answer(target, spans(target), None, sampling, prefill_rows=7).logprobs == spelled.logprobs
    )


def test_no_chunk_splits_positions_that_attend_to_each_other(target):
    both_ways = spans(target, bidirectional=True)
    whole = answer(target, both_ways).logprobs
    assert answer(target, both_ways, prefill_rows=5).logprobs == whole
    assert answer(target, spans(target)).logprobs != whole


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_prefix_is_reused_only_for_the_same_image(target, bidirectional):
    engine, found = Engine(target, EngineConfig()), []
    for tokens in SHOWN, SHOWN[::-1], SHOWN:
        images = spans(target, tokens, bidirectional)
        found.append(tiny.finish(engine, PROMPT, SAMPLING, images=images))
    assert [request.reused for request in found] == [0, 0, 48]
    assert found[0].logprobs == found[2].logprobs != found[1].logprobs


@pytest.mark.parametrize("in_graphs", [False, True])
def test_a_drafter_sees_the_text_and_its_hidden_states_without_the_image(target, in_graphs):
    class Watching(Knowing):
        taps = (2,)

        def observe(self, states, verified):
            seen.extend(news.taps for news in verified)
            super().observe(states, verified)

    seen, images = [], spans(target, bidirectional=True)
    plain = answer(target, images)
    drafter = Watching(target, [plain.text[:3] + plain.text[33:]])
    engine = graphed(target, budget=8) if in_graphs else Engine(target, EngineConfig(budget=8))
    drafted = tiny.finish(engine, PROMPT, SAMPLING, drafter, images=images, record=(2,))
    assert drafted.logprobs == plain.logprobs and max(drafted.accepted) > 1
    observed, text_rows = torch.cat(seen), torch.cat([drafted.recorded[:3], drafted.recorded[33:]])
    assert torch.equal(observed, text_rows[: len(observed)])
    assert not in_graphs or is_empty(engine)
