"""What every registered kind must do."""

import numpy as np
import pytest
import torch

from draftloop.drafters.base import Verified
from draftloop.drafters.kinds import KINDS
from draftloop.drafters.tree import ROOT, Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.replay import replay
from draftloop.registry.checkpoint import load_drafter
from tests import tiny


@pytest.fixture(params=KINDS)
def drafter(request, target, checkpoint):
    kind = KINDS[request.param]
    drafter = load_drafter(checkpoint, target) if kind.trainable else kind(target)
    assert type(drafter) is kind
    drafter.pack(target.kernels)
    return drafter


@pytest.fixture
def prompts(lessons):
    return [lesson.text[: lesson.prompt_length] for lesson in lessons[:8]]


def test_it_is_lossless_and_gets_drafts_accepted(drafter, target, lessons, prompts):
    requests = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=6)
    assert [request.text for request in requests] == [lesson.text for lesson in lessons[:8]]
    assert sum(sum(request.accepted) for request in requests) > 20


def test_it_drafts_the_same_in_a_chunked_batch_as_alone(drafter, target, prompts):
    together = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=6, prefill_rows=5)
    alone = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=6, max_requests=1)
    assert [request.accepted for request in together] == [request.accepted for request in alone]


@pytest.mark.parametrize("budget", [1, 5, 16])
def test_replay_takes_the_very_steps_that_the_engine_takes(
    drafter, target, lessons, prompts, budget
):
    served = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=budget)
    replayed = [replay(drafter, lesson, Budget(budget)) for lesson in lessons[:8]]
    assert [answer.accepted for answer in replayed] == [request.accepted for request in served]


def test_one_branch_makes_chains(drafter, target, prompts, monkeypatch):
    trees, propose = [], drafter.propose
    monkeypatch.setattr(drafter, "propose", lambda *a: trees.extend(made := propose(*a)) or made)
    tiny.run(target, prompts, tiny.greedy(40), drafter, budget=4, branches=1)
    assert all(tree.parents == list(range(ROOT, len(tree) - 1)) for tree in trees)
    assert max(map(len, trees)) == 4


def test_it_drafts_the_same_from_a_reused_prefix(drafter, target):
    engine = Engine(target, EngineConfig(budget=6))
    prompt = tiny.encode(target, " ".join(tiny.sentences(5)))
    cold, warm = (tiny.finish(engine, prompt, tiny.greedy(40), drafter) for _ in range(2))
    assert cold.reused == 0 < len(prompt) - 16 <= warm.reused
    assert warm.accepted == cold.accepted
    assert sum(warm.accepted)


@torch.no_grad()
def test_its_trees_fit_the_budget_and_their_chances_add_up(drafter, lessons):
    lesson, budgets = lessons[0], [0, 1, 7]
    states = [drafter.new_state() for _ in budgets]
    # End on a token that occurred before, so that every kind has something to say.
    last = max(at for at, token in enumerate(lesson.text) if token in lesson.text[:at])
    drafter.observe(states, [Verified(lesson.text[: last + 1], lesson.taps[:last])] * len(budgets))
    trees = drafter.propose(states, [Budget(nodes) for nodes in budgets])
    assert [len(tree) for tree in trees] == budgets
    tree = trees[-1]
    tree.check(Budget(7), 259)
    for node in (ROOT, *range(len(tree))):
        children = np.array(tree.chances)[np.array(tree.parents) == node]
        assert children.sum() <= (1 if node == ROOT else tree.chances[node]) + 1e-6
