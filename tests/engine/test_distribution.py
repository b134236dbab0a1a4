"""Unseeded answers have the target's distribution, under both rules, while the budget prunes."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from draftloop.check.distribution import Experiment
from draftloop.check.drafters import Opinionated
from draftloop.drafters.tree import Proposal, Tree
from draftloop.engine import rejection, walk
from draftloop.engine.budget.measured import MeasuredBudget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.kernels import sampling
from tests import tiny
from tests.engine.clock import Simulation

ALPHABET = [10, 20, 30]
LEVEL = 1e-3


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.load(tiny.write_target(tmp_path_factory.mktemp("small"), num_hidden_layers=1))


@pytest.fixture(scope="module")
def experiment(small):
    return Experiment(small, [1, 2], ALPHABET, length=5, temperature=3.0)


def p_value(small, experiment, rule, count, monkeypatch):
    """Also makes sure that drafts were accepted, rejected and pruned."""
    choose, sizes = MeasuredBudget.choose, np.zeros(2)

    def counting(budget, trees):
        chosen = choose(budget, trees)
        sizes[:] += [sum(map(len, x.values())) for x in (trees, chosen)]
        return chosen

    monkeypatch.setattr(MeasuredBudget, "choose", counting)
    simulation = Simulation(small, EngineConfig(rule=rule), cheap_rows=120, slope=0.002)
    requests = experiment.sample(simulation.engine, Opinionated(small, ALPHABET), count)
    (proposed, verified), accepted = sizes, sum(sum(request.accepted) for request in requests)
    assert count / 10 < accepted < verified < 0.9 * proposed
    return experiment.p_value(requests)


@pytest.mark.parametrize("rule", ["match", "rejection"])
def test_sampled_answers_have_the_targets_distribution(small, experiment, rule, monkeypatch):
    assert p_value(small, experiment, rule, 8000, monkeypatch) > LEVEL


def forget_the_residual(monkeypatch):
    monkeypatch.setattr(rejection, "residual", lambda target, expected: target)


def share_noise_between_positions(monkeypatch):
    noise = sampling.noise
    monkeypatch.setattr(sampling, "noise", lambda keys, positions: noise(keys, 0 * positions))


def prune_by_the_drafts_own_token(monkeypatch):
    pruned = Tree.pruned

    def peeking(tree, count):
        return Tree() if tree.tokens[:1] == ALPHABET[:1] else pruned(tree, count)

    monkeypatch.setattr(Tree, "pruned", peeking)


@pytest.mark.parametrize(
    ("rule", "bias"),
    [
        ("match", share_noise_between_positions),
        ("rejection", forget_the_residual),
        ("rejection", prune_by_the_drafts_own_token),
    ],
)
def test_the_same_test_rejects_a_biased_sampler(small, experiment, rule, bias, monkeypatch):
    bias(monkeypatch)
    assert p_value(small, experiment, rule, 4000, monkeypatch) < LEVEL


@pytest.mark.parametrize("siblings", [1, 2, 3])
def test_judging_leaves_the_weight_of_tokens_that_were_never_proposed(siblings):
    target = torch.tensor([1.0, 6.0, 0.0, 2.0, 1.0], dtype=torch.float64)
    proposal = Proposal(np.array([0, 2, 1]), np.array([0.6, 0.3, 0.1]))
    noise, seen, count = np.random.default_rng(0), np.zeros(5), 4000
    for _ in range(count):
        drafts = noise.choice(proposal.tokens, siblings, replace=False, p=proposal.chances)
        rejection.judge(left := target.clone(), proposal, drafts.tolist(), noise)
        seen[noise.choice(5, p=(left / left.sum()).numpy())] += 1
    assert seen[2] == 0
    assert chisquare(seen[target > 0], count * target[target > 0] / 10).pvalue > LEVEL


def test_eagle3s_drawn_drafts_keep_the_distribution(target, eagle3, samples, monkeypatch):
    judged, sample = [], samples[0]
    monkeypatch.setattr(walk, "judge", lambda *a: judged.append(1) or rejection.judge(*a))
    likely = list(dict.fromkeys(sample.text[sample.prompt_length :]))[:3]
    experiment = Experiment(target, sample.text[: sample.prompt_length], likely, 3, 2.0)
    engine = Engine(target, EngineConfig(budget=4, rule="rejection"))
    tiny.finish(engine, [1, 2], tiny.greedy(9, temperature=1, seed=1), eagle3)
    assert not judged
    requests = experiment.sample(engine, eagle3, 1500)
    assert len(judged) > 1500 and sum(sum(request.accepted) for request in requests) > 300
    assert experiment.p_value(requests) > LEVEL
