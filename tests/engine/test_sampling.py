from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.engine.slots import RequestSlots
from draftloop.engine.stream import Stream
from draftloop.kernels import sampling as reference

LOGITS = torch.randn(600, generator=torch.Generator().manual_seed(0)) * 2


def request(sampling, prompt=(0,), answer=()):
    made = Request(list(prompt), sampling, None, 10**6, frozenset([7]), str)
    made.text += answer
    return made


def in_a_slot(request, vocab):
    """The samplers, and the row that draws the request's next token."""
    stream = Stream(torch.device("cpu"), float)
    slots = RequestSlots(1, len(request.text), vocab, 0, stream)
    slots.join(request)
    row = [request.slot], [len(request.text)], [[-1]]
    return slots.samplers, reference.SampledRows(*map(stream.integers, row))


def drawn(sampling, length=1):
    made = in_a_slot(request(sampling, [0] * length), len(LOGITS))
    return int(reference.sample(LOGITS[None], *made).tokens)


def adjust(logits, request):
    options = request.sampling.columns(request.prompt_length)[None]
    logits[:] = reference.adjusted(logits[None], *in_a_slot(request, len(logits)), options)[0]


def weights(logits, samplings):
    return reference.weights(logits, np.stack([sampling.columns(1) for sampling in samplings]))


shapings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.5, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 9, 599, 5000]),
    top_p=st.sampled_from([1.0, 0.95, 0.3]),
    min_p=st.sampled_from([0.0, 0.05]),
)


@given(st.lists(shapings, min_size=1, max_size=4))
def test_each_rows_options_shape_it_as_in_transformers_and_as_if_alone(samplings):
    together = weights(LOGITS.repeat(len(samplings), 1), samplings)
    for ours, sampling in zip(together, samplings, strict=True):
        scores = LOGITS[None].double()
        for warper in (
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS)),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ):
            scores = warper(None, scores)
        torch.testing.assert_close(ours / ours.sum(), scores[0].softmax(0))
        assert torch.equal(ours, weights(LOGITS[None], [sampling])[0])


def test_the_repetition_penalty_is_that_of_transformers():
    ours = LOGITS.clone()
    adjust(ours, request(Sampling(repetition_penalty=1.5), [0, 1, 2], [2, 3, 4, 5]))
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    torch.testing.assert_close(ours, penalty(torch.arange(6)[None], LOGITS[None].clone())[0])


def test_frequency_and_presence_count_the_answer_alone():
    logits = torch.zeros(8)
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=2, logit_bias={0: 3, 2: 1})
    adjust(logits, request(sampling, [1, 1], [2, 2, 3]))
    assert logits.tolist() == [3, 0, -2, -2.5, 0, 0, 0, 0]


@pytest.mark.parametrize(("written", "barred"), [(2, True), (3, False)])
def test_min_tokens_bars_the_end_until_that_many_are_written(written, barred):
    logits = torch.zeros(8)
    adjust(logits, request(Sampling(min_tokens=3), answer=[1] * written))
    assert logits.isinf().tolist() == [False] * 7 + [barred]


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    options, count = {"temperature": 0.5, "top_k": 6}, 2000
    if varied == "seed":
        tokens = Counter(drawn(Sampling(**options, seed=seed)) for seed in range(count))
    else:
        tokens = Counter(drawn(Sampling(**options, seed=1), length) for length in range(count))
    top = LOGITS.topk(6)
    seen = [tokens[token] for token in top.indices.tolist()]
    assert chisquare(seen, (top.values.double() / 0.5).softmax(0) * count).pvalue > 0.01
    assert chisquare(seen, top.values.double().softmax(0) * count).pvalue < 0.01


def test_unseeded_requests_differ():
    assert len({drawn(Sampling(temperature=2)) for _ in range(50)}) > 1


@pytest.mark.parametrize("options", [{"top_p": 1e-30}, {"min_p": 1}, {"temperature": 1e-5}])
def test_extreme_options_give_the_greedy_token(options):
    assert drawn(Sampling(**{"temperature": 1} | options)) == LOGITS.argmax()
