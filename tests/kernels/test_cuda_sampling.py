"""Sampling and logprobs in one launch, in Triton's interpreter, beside their references."""

import pytest
import torch

from draftloop.kernels import sampling
from draftloop.kernels.sampling import Option, SampledRows

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels.cuda import probes, scores
from draftloop.kernels.cuda.interpreter import interpreted_kernels


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(scores, "BLOCK", 128)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("dtype", "vocab", "masked"),
    [(torch.bfloat16, 259, False), (torch.float32, 300, True), (torch.float16, 11, False)],
)
def test_every_option_draws_the_token_that_the_reference_draws(dtype, vocab, masked):
    kernels, (_, samplers, rows) = interpreted_kernels(dtype), probes.draws(dtype, vocab, masked)
    for _ in range(4):
        logits = (2 * torch.randn(len(rows.slots), vocab)).to(dtype)
        rows = rows._replace(positions=rows.positions + 13, drafts=logits.topk(3).indices)
        found, expected = (x.sample(logits, samplers, rows) for x in (kernels, sampling))
        asked = samplers.options[rows.slots, Option.LOGPROBS] != 0
        assert torch.equal(found.tokens, expected.tokens)
        torch.testing.assert_close(found.scores.own[asked], expected.scores.own[asked])
        torch.testing.assert_close(found.scores.top[asked], expected.scores.top[asked])


def alike(logits, count, **settings):
    """`count` rows of one request with the same logits, at successive positions, with no path."""
    _, samplers, _ = probes.draws(torch.float32, len(logits), masked=False)
    for name, value in settings.items():
        samplers.options[0, Option[name.upper()]] = value
    slots, drafts = torch.zeros(count, dtype=torch.int64), torch.zeros(count, 0, dtype=torch.int64)
    return logits.expand(count, -1), samplers, SampledRows(slots, torch.arange(count), drafts)


@pytest.mark.parametrize(
    ("settings", "drawn"),
    [
        ({}, {3}),
        ({"temperature": 9, "top_k": 3}, {3, 131, 7, 200}),
        ({"temperature": 1, "top_p": 0.01}, {3, 131}),
        ({"temperature": 1, "min_p": 1}, {3, 131}),
        ({"temperature": 1e-40}, {3, 131}),
        ({"temperature": 99, "top_k": 100}, {3, 131, 7, 200, 258}),
    ],
)
def test_ties_stay_together_and_an_impossible_token_is_never_drawn(settings, drawn):
    logits = torch.full((259,), -torch.inf)
    logits[[3, 131, 7, 200, 258]] = torch.tensor([2.0, 2, 1, 1, 0])
    inputs = alike(logits, 16, **settings)
    tokens = interpreted_kernels().sample(*inputs).tokens
    assert torch.equal(tokens, sampling.sample(*inputs).tokens)
    assert set(tokens.tolist()) == drawn


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_tokens_of_the_vocabulary(value):
    """A token outside it would be an illegal address in the next pass, which kills the process."""
    inputs = alike(torch.full((140,), value), 1, temperature=1, top_k=5, top_p=0.5, logprobs=1)
    tokens, found = interpreted_kernels().sample(*inputs)
    assert {*tokens.tolist(), *found.alternatives[0].tolist()} <= set(range(140))


def test_logprobs_rank_ties_by_token_and_have_the_same_bits_as_when_sampling():
    kernels, logits = interpreted_kernels(), torch.randn(300).round()
    logits[[5, 133, 261]] = torch.tensor([8.0, 9, 8])  # one lane holds them all
    inputs = alike(logits, 2, temperature=5, logprobs=1)
    tokens, drawn = kernels.sample(*inputs)
    found, expected = kernels.score(inputs[0], tokens), sampling.score(inputs[0], tokens)
    assert all(map(torch.equal, found, drawn))
    torch.testing.assert_close(found[:2], expected[:2])
    assert torch.equal(found.alternatives[0], logits.sort(descending=True, stable=True)[1][:20])


def test_tables_of_another_vocabulary_are_refused():
    logits, samplers, rows = alike(torch.zeros(20), 1)
    with pytest.raises(ValueError, match="must be 19 wide"):
        interpreted_kernels().sample(logits[:, :19], samplers, rows)
