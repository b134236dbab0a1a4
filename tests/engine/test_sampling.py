from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from draftloop.engine.request import Request, Sampling
from draftloop.engine.sampling import sample, weights

LOGITS = torch.randn(50, generator=torch.Generator().manual_seed(0)) * 2


def draw(sampling, length=1):
    return sample(LOGITS[None], [Request([0] * length, sampling, None, 10**6)])[0]


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.5, 50, 1), (1, 5, 1), (2, 9, 0.7)])
def test_the_options_shape_the_distribution_as_in_transformers(temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, LOGITS[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, scores))
    ours = weights(LOGITS, Sampling(temperature=temperature, top_k=top_k, top_p=top_p))
    torch.testing.assert_close((ours / ours.sum()).float(), scores[0].softmax(0))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    options, count = {"temperature": 1.3, "top_k": 6}, 3000
    if varied == "seed":
        drawn = Counter(draw(Sampling(**options, seed=seed)) for seed in range(count))
    else:
        drawn = Counter(draw(Sampling(**options, seed=1), length) for length in range(count))
    top = LOGITS.topk(6)
    seen = [drawn[token] for token in top.indices.tolist()]
    assert chisquare(seen, (top.values.double() / 1.3).softmax(0) * count).pvalue > 0.01
    assert chisquare(seen, top.values.double().softmax(0) * count).pvalue < 0.01


def test_unseeded_requests_differ():
    assert len({draw(Sampling(temperature=2)) for _ in range(50)}) > 1


@pytest.mark.parametrize("options", [{"temperature": 1e-30}, {"temperature": 1, "top_p": 1e-30}])
def test_extreme_options_give_the_greedy_token(options):
    assert draw(Sampling(**options)) == LOGITS.argmax()
