import torch

from draftloop.drafters.base import Sample
from draftloop.drafters.trained.eagle3 import Eagle3
from tests.train.logits import logits_of


def repeating(target, seed):
    """An answer that repeats its prompt. Its hidden states tell each position's token."""
    noise = torch.Generator().manual_seed(seed)
    text = torch.randperm(256, generator=noise)[:12].repeat(2)
    states = target.embedding[text].bfloat16()
    return Sample(text.tolist(), 12, states[:-1, None], states[11:-1])


def test_an_untrained_drafter_with_no_copy_head_already_leans_to_copying(target):
    torch.manual_seed(0)
    config = Eagle3.Config(copy=False, taps=(0,), vocab_coverage=1)
    drafter = Eagle3.untrained(target, config, [repeating(target, seed) for seed in range(96)])
    ranks = []
    for sample in (repeating(target, seed) for seed in range(100, 140)):
        logits, wanted = logits_of(drafter, sample)[0], torch.tensor(sample.text[13:])
        ranks.append((logits > logits.gather(1, wanted[:, None])).sum(1))
    assert torch.cat(ranks).median() < 100  # by chance it would be 128, give or take 6
