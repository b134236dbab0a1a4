"""The largest trees, the smallest draft vocabularies and the context's end, with random weights."""

from dataclasses import replace

import pytest
import torch

from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import Passes
from tests import tiny
from tests.train.gradients import random_drafter, random_samples

NAMES = "dflash:path dflash:maps dflash:refined gumiho hydra:chimera ppd ppd:prompts kangaroo:exits"


@pytest.mark.parametrize("vocabulary", [1, 40])
@pytest.mark.parametrize("name", NAMES.split())
@torch.no_grad()
def test_trees_are_sound_at_the_largest_budget_at_both_ends_of_a_text(target, name, vocabulary):
    drafter = random_drafter(target, name).with_vocabulary(torch.arange(vocabulary))
    drafter.tree_policy = replace(drafter.tree_policy, min_gain=0)
    drafter.pack(target.kernels)
    [sample] = random_samples(target, drafter.taps, [(1, tiny.CONTEXT - 2)])
    prompts = 0 if drafter.prompt_embeddings is None else len(drafter.prompt_embeddings)
    for length in 2, tiny.CONTEXT - 1:
        state, nodes = drafter.new_state(Origin()), tiny.CONTEXT - length  # as the engine limits it
        news = Verified(sample.text[:length], sample.taps[: length - 1])
        if Passes.needed(drafter):
            news = Passes(drafter, length + nodes + prompts).complete(news, min(prompts, nodes))
        drafter.observe([state], [news])
        [tree] = drafter.propose([state], [Budget(nodes)])
        tree.check(Budget(nodes), target.shape.vocab, prompts)
        assert tree
