"""Rejected draft nodes: how they are collected, stored and trained on."""

from dataclasses import replace

import pytest
import torch

from draftloop.config import TrainingConfig, load_config
from draftloop.data.branches import with_own_drafts
from draftloop.data.recorder import recorded_boundaries, reread, sample_of
from draftloop.data.samples import Samples, holds_samples, write_samples
from draftloop.drafters.base import Branches, Sample
from draftloop.drafters.kinds import kind_named
from draftloop.drafters.parts import batch as packing
from draftloop.drafters.parts import branches as rows
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.graphs import Eager
from draftloop.engine.nodes import node_room
from draftloop.errors import UserError
from draftloop.serve.proxy.checks import check_settings
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.train.gradients import random_drafter, random_samples, trained_weights


def path_to(branches, node):
    parent = int(branches.parents[node])
    return [*(path_to(branches, parent) if parent >= 0 else []), int(branches.tokens[node])]


def text_to(sample, node):
    shared = sample.prompt_length + int(sample.branches.forks[node]) + 1
    return sample.text[:shared] + path_to(sample.branches, node)


def check_states(target, sample):
    """Each node left the answer, and has the states that the target gives its text alone."""
    own, answer = sample.branches, sample.text[sample.prompt_length :]
    nodes = range(len(own.tokens))
    assert all(path_to(own, n)[0] != answer[own.forks[n] + 1] for n in nodes)
    assert own.parents.max() >= 0
    texts = [([*text_to(sample, n), 0], sample.prompt_length) for n in nodes]
    alone = [x.hidden[-1] for x in reread(Engine(target, EngineConfig()), texts, (2,))]
    torch.testing.assert_close(own.hidden, torch.stack(alone), atol=0.03, rtol=0.03)


@pytest.fixture(scope="module")
def drafted(eagle3, samples):
    return list(with_own_drafts(eagle3, samples[:2], Budget(5)))


@pytest.mark.parametrize(("recorder", "temperature"), [(None, 0), (None, 1), (Eager, 0)])
def test_a_request_keeps_every_node_that_was_rejected(target, eagle3, recorder, temperature):
    engine = Engine(target, EngineConfig(budget=4, max_requests=2), recorder=recorder)
    sampling = replace(tiny.greedy(16), temperature=temperature, seed=1)
    fields = {"record": recorded_boundaries(target, eagle3.taps), "node_room": node_room(eagle3)}
    prompts = [tiny.encode(target, text) for text in tiny.sentences(2)]
    for request in engine.run(engine.request(x, sampling, eagle3, **fields) for x in prompts):
        check_states(target, sample := sample_of(target, request))
        unused = request.drafted - sum(request.accepted) - len(sample.branches.tokens)
        assert 0 <= unused <= 4  # those that follow the answer's last token


@pytest.mark.parametrize("kind", ["suffix", "recycle", "lookup+suffix"])
def test_drafts_that_can_spell_other_requests_text_are_not_kept(target, kind):
    assert node_room(kind_named(kind)(target)) == 0 < node_room(kind_named("lookup")(target))


def test_a_drafters_own_drafts_are_verified_along_a_finished_answer(target, drafted):
    check_states(target, drafted[0])


def test_branches_are_stored_with_their_sample(drafted, samples, tmp_path):
    write_samples(file := tmp_path / "samples", [samples[2], *drafted])
    plain, wanted, unwanted = Samples([(file, row) for row in range(3)], {(file, 0), (file, 1)})
    assert holds_samples(file) and plain.branches is None and unwanted.branches is None
    assert all(map(torch.equal, wanted.branches, drafted[0].branches))


def branching(sample, paths):
    """The sample with a branch for each fork and path, and random states."""
    tokens, parents, forks = [], [], []
    for fork, path in paths:
        parents += [-1, *range(len(tokens), len(tokens) + len(path) - 1)]
        tokens, forks = tokens + path, forks + [fork] * len(path)
    noise = torch.Generator().manual_seed(0)
    hidden = torch.randn(len(tokens), sample.hidden.shape[1], generator=noise).bfloat16()
    return replace(sample, branches=Branches(*map(torch.tensor, (tokens, parents, forks)), hidden))


def as_answer(sample, node):
    """A sample whose last row is that node, with no target states beyond its fork."""
    text, own = [*text_to(sample, node), 0], sample.branches
    taps = torch.cat([sample.taps, sample.taps])[: len(text) - 1]
    hidden = own.hidden[node].expand(len(text) - sample.prompt_length, -1)
    return Sample(text, sample.prompt_length, taps, hidden)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("name", ["eagle3", "eagle3:deep", "eagle3:window", "eagle3:rooted"])
def test_a_node_has_the_loss_of_the_same_draft_in_an_answer(target, name, rounded, monkeypatch):
    for module in packing, rows:
        monkeypatch.setattr(module, "cpu_bfloat16", lambda device, hidden: rounded)
    drafter = random_drafter(target, name)
    first, second, *_, last = random_samples(target, drafter.taps)
    first = branching(first, [(30, [1, 0]), (0, [200]), (7, [0, 201]), (7, [1])])
    own = [first, second, branching(last, [(21, [0, 0]), (3, [202, 202])])]
    losses, head = [], drafter.head.forward

    def noting(*arguments):
        losses.append((found := head(*arguments))[0])
        return found

    monkeypatch.setattr(drafter.head, "forward", noting)
    drafter(drafter.prepare(own))
    together, apart = losses[1].sum(), 0
    for sample in own[::2]:
        for node in range(len(sample.branches.tokens)):
            batch = drafter.prepare([as_answer(sample, node)])
            counted = torch.zeros_like(batch.counted)
            counted[len(path_to(sample.branches, node)), -1] = True
            drafter(batch._replace(counted=counted))
            apart += losses[-1].sum()
    weights = [weight for _, weight in trained_weights(drafter)]
    ours, theirs = (
        torch.autograd.grad(x, weights, materialize_grads=True) for x in (together, apart)
    )
    torch.testing.assert_close((together, ours), (apart, theirs), atol=1e-3, rtol=1e-3)


def test_the_branches_weight_scales_what_they_add_to_the_loss(target):
    drafter, losses = random_drafter(target, "eagle3"), []
    own = [branching(random_samples(target, drafter.taps)[0], [(3, [5, 6])])]
    for weight in 0, 1, 2:
        drafter.config = replace(drafter.config, branch_weight=weight)
        losses.append(drafter(drafter.prepare(own))[0].item())
    assert losses[0] < losses[1] == pytest.approx((losses[0] + losses[2]) / 2)


def test_a_retrain_takes_the_recipes_branch_weight_or_else_keeps_its_own(target, samples):
    def continued(start, **options):
        return Trainer(target, samples[:2], TrainingConfig(options=options), start).drafter

    second = continued(continued(None), branch_weight=0.25)
    assert second.config.branch_weight == continued(second).config.branch_weight == 0.25


def test_a_server_that_has_no_rejected_drafts_refuses_to_capture_them():
    with pytest.raises(UserError, match=r"capture\.branches"):
        check_settings(load_config([], {"capture.branches": True, "backend.kind": "vllm"}))
