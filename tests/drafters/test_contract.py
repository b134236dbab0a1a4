"""What every registered kind must do."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from draftloop.drafters.base import Origin, Sample, Verified
from draftloop.drafters.parts.backbone import DraftKVCache
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.replay import Passes, replay
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.engine.clock import Simulation
from tests.family import TRAINED, VARIANTS
from tests.train.logits import logits_of, outputs_of

UNSTORED = Origin(store=False)
every_kind = pytest.mark.parametrize("name", VARIANTS)
every_trained_kind = pytest.mark.parametrize("name", TRAINED)
pytestmark = pytest.mark.xdist_group("family")


@pytest.fixture
def family(family, name, request):
    """An MTP head needs a target that ships one."""
    return request.getfixturevalue("mtp_families")[name] if name.startswith("mtp") else family


@pytest.fixture
def drafter(family, name):
    drafter = family.packed(name)
    assert drafter.kind == name.partition(":")[0]
    return drafter


@pytest.fixture
def prompts(family):
    return [text[:length] for text, length in family.texts[:4]]


def run(drafter, prompts, sampling=None, **settings):
    """With nothing remembered, so that one request cannot help the next."""
    engine, sampling = Engine(drafter.target, EngineConfig(**settings)), sampling or tiny.greedy(40)
    requests = [engine.request(prompt, sampling, drafter, origin=UNSTORED) for prompt in prompts]
    list(engine.run(requests))
    return requests


def accepted(requests):
    return [request.accepted for request in requests]


@every_kind
def test_it_is_lossless_and_drafts_the_same_in_a_chunked_batch_as_alone(drafter, family, prompts):
    together = run(drafter, prompts, budget=6, prefill_rows=5)
    assert [request.text for request in together] == [text for text, _ in family.texts[:4]]
    assert sum(map(sum, accepted(together))) > 8
    assert accepted(together) == accepted(run(drafter, prompts, budget=6, max_requests=1))
    for kv in (module for module in drafter.modules() if isinstance(module, DraftKVCache)):
        assert kv.pool.free == kv.pool.size > 0


@every_kind
def test_seeded_text_is_the_same_up_to_the_end_of_the_context(drafter):
    repeats = dict.fromkeys([7, 8, 9], 10)  # so that the kinds that look text up find some
    prompt = [[7, 8, 9] * 81]
    sampling = Sampling(temperature=0.8, seed=1, ignore_eos=True, logit_bias=repeats)
    [plain] = tiny.run(drafter.target, prompt, sampling)
    [fast] = run(drafter, prompt, sampling, budget=6)
    assert (fast.text, len(fast.text)) == (plain.text, tiny.CONTEXT)
    assert fast.drafted


@every_kind
def test_it_works_under_the_measured_budget_and_rejection_sampling(drafter):
    sampling = Sampling(max_tokens=16, temperature=1, top_k=2, logit_bias={7: 99, 8: 99})
    engine = Simulation(drafter.target, EngineConfig(rule="rejection")).engine
    asked = (
        engine.request([7, 8, 8, 7, 7, 8], sampling, drafter, origin=UNSTORED) for _ in range(3)
    )
    requests = list(engine.run(asked))
    assert sum(request.drafted for request in requests)
    assert {token for request in requests for token in request.answer} <= {7, 8}


@every_kind
@pytest.mark.parametrize("budget", [1, 16])
def test_replay_takes_the_very_steps_that_the_engine_takes(drafter, family, prompts, budget):
    drafter.top_tokens = 0  # a replay verifies no node, and so cannot show them
    replayed = [replay(drafter, x, Budget(budget)) for x in family.samples(drafter.taps)[:2]]
    assert accepted(replayed) == accepted(run(drafter, prompts[:2], budget=budget))


@every_kind
def test_its_trees_keep_to_the_budget_and_their_chances_add_up(drafter, prompts, monkeypatch):
    trees, propose = [], drafter.propose
    monkeypatch.setattr(drafter, "propose", lambda *a: trees.extend(made := propose(*a)) or made)
    run(drafter, prompts[:2], budget=3, branches=1)
    for chain in map(Tree.drafts, trees):
        assert chain.parents == list(range(ROOT, len(chain) - 1))
    assert max(map(len, trees)) == 3
    run(drafter, prompts[:2], budget=7)
    assert max(map(len, trees)) == 7
    for tree in trees:
        for node in {ROOT, *range(len(tree))} - tree.probes:
            children = sum(tree.chances[child] for child in set(tree.children(node)) - tree.probes)
            assert children <= (1 if node == ROOT else tree.chances[node]) + 1e-6


@every_kind
def test_it_drafts_the_same_from_a_reused_prefix(drafter):
    target = drafter.target
    engine = Engine(target, EngineConfig(budget=6))
    asked = tiny.encode(target, " ".join(tiny.sentences(5))), tiny.greedy(30), drafter
    cold, warm = (tiny.finish(engine, *asked, origin=UNSTORED) for _ in range(2))
    assert cold.reused == 0 < len(asked[0]) - 16 <= warm.reused
    assert warm.accepted == cold.accepted
    assert warm.drafted


@pytest.mark.parametrize("name", [name for name in TRAINED if "+" not in name])
@torch.no_grad()
def test_training_and_drafting_give_the_same_logits(drafter, family, name):
    trained, batch = family.load(name), family.samples(drafter.taps)[:2]
    sample, chances, depths = batch[1], [], set()
    if fixed := getattr(drafter.config, "fixed_exit", None):  # training shows its first tap's exit
        batch = [replace(x, taps=x.taps[:, drafter.taps.index(fixed) :]) for x in batch]
    for logits, outputs in zip(
        logits_of(trained, *batch), outputs_of(trained, *batch), strict=True
    ):
        shares, order = logits.softmax(1).sort(descending=True)
        confident = trained.confident(shares, outputs)
        chances.append(torch.empty_like(shares).scatter(1, order, confident))
    drafter.tree_policy = replace(drafter.tree_policy, min_gain=0)
    passes = Passes(drafter, len(sample.text) + 32) if Passes.needed(drafter) else None
    # Training makes the target's KV again, from hidden states that a sample has rounded.
    tolerance = 3e-2 if drafter.reads_kv else 1e-3
    if getattr(drafter, "_search", None):  # it holds a product of two matrices in float16
        tolerance = 5e-3
    drafter.head.ngrams = None  # rescoring is no part of training
    for row in range(30):
        length, state = sample.prompt_length + 1 + row, drafter.new_state(UNSTORED)
        news = Verified(sample.text[:length], sample.taps[: length - 1])
        prompts = 0 if drafter.prompt_embeddings is None else len(drafter.prompt_embeddings)
        drafter.observe([state], [passes.complete(news, prompts) if passes else news])
        [tree] = drafter.propose([state], [Budget(32)])
        expected = 1.0
        for depth, node in enumerate(tree.follow(sample.text[length : length + 3])):
            # A kind that reads only tokens trains on one depth, which stands for all.
            own = chances[depth][row] if len(chances) > 1 else chances[0][row + depth]
            expected *= own[tree.tokens[node]].item()
            assert tree.chances[node] == pytest.approx(expected, rel=tolerance)
            depths.add(depth)
    assert depths == {0, 1, 2}


@every_kind
def test_saving_and_loading_change_nothing(drafter, family, name, prompts, tmp_path):
    save_drafter(family.load(name), tmp_path / "first")
    save_drafter(again := load_drafter(tmp_path / "first", family.target), tmp_path / "second")
    assert len({(tmp_path / x / "config.json").read_text() for x in ("first", "second")}) == 1
    again.pack(family.target.kernels)
    assert accepted(run(again, prompts[:1], budget=6)) == accepted(
        run(drafter, prompts[:1], budget=6)
    )


@every_trained_kind
def test_it_goes_on_from_where_it_was_even_with_new_tokens_and_short_answers(family, name):
    old = family.load(name)
    whole, other = family.samples(old.taps)[:2]
    end = whole.prompt_length + 2
    short = Sample(whole.text[:end], whole.prompt_length, whole.taps[: end - 1], whole.hidden[:2])
    strange = replace(other, text=[*other.text[: other.prompt_length], *range(200, 240)])
    recipe = family.recipe(name, steps=3, batch_size=1, learning_rate=1e-9)
    trainer = Trainer(family.target, [short, whole, strange], recipe, old)
    assert all(np.isfinite(metrics["loss"]) for metrics in trainer.run())
    pairs = zip(*(getattr(x, "parts", [x]) for x in (old, trainer.drafter)), strict=True)
    for before, after in ((a, b) for a, b in pairs if a.trainable):
        had = set(before.vocabulary)
        assert had < set(after.vocabulary) or len(had) == family.target.shape.vocab
        sample = family.samples(before.taps)[0]
        old_logits, new_logits = (
            logits_of(x, sample)[0][:, before.vocabulary] for x in (before, after)
        )
        torch.testing.assert_close(new_logits, old_logits, atol=1e-3, rtol=0)
