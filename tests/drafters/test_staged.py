"""An `lm` whose passes are saved by a smaller drafter, or taken while the target verifies."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from draftloop.config import LearnConfig
from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.staged import Staged
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.drafters.tree import Budget, Draw
from draftloop.engine import ahead
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.registry.resolve import find_drafter
from draftloop.serve.registry_watcher import RegistryWatcher
from tests import tiny
from tests.drafters import test_contract as contract
from tests.stores import register

pytestmark = pytest.mark.xdist_group("family")


@pytest.fixture
def prompts(family):
    return [text[:length] for text, length in family.texts[:4]]


def copy_of(target, **options):
    """The target itself as an `lm`: the middle stage of a hierarchy."""
    config = LanguageModel.Config(model=target.source.name, copy=False, **options)
    return LanguageModel.untrained(target, config, [])


def counted(drafter):
    """Pack it. Returns a list that gets the thread of each pass of its first part's backbone."""
    drafter.pack(drafter.target.kernels)
    passes, backbone = [], getattr(drafter, "parts", [drafter])[0].backbone
    backbone.register_forward_hook(lambda *_: passes.append(threading.current_thread()))
    return passes


@pytest.mark.parametrize("small", ["lookup", "eagle3"])
def test_a_staged_drafter_keeps_the_contract(family, prompts, small, monkeypatch):
    drafter = Staged(family.load("lm"), family.load(small))
    drafter.pack(family.target.kernels)
    contract.test_it_is_lossless_and_drafts_the_same_in_a_chunked_batch_as_alone(
        drafter, family, prompts
    )
    contract.test_seeded_text_is_the_same_up_to_the_end_of_the_context(drafter)
    contract.test_its_trees_keep_to_the_budget_and_their_chances_add_up(
        drafter, prompts, monkeypatch
    )


def test_a_stage_saves_passes_and_leaves_a_chain_as_it_was(family, prompts):
    found = []
    for small in None, family.load("eagle3"):
        drafter = copy_of(family.target, min_gain=0)
        drafter = Staged(drafter, small) if small else drafter
        passes = counted(drafter)
        requests = contract.run(drafter, prompts[:2], budget=6, branches=1, max_requests=1)
        found.append((contract.accepted(requests), len(passes)))
    (expected, alone), (accepted, staged) = found
    assert accepted == expected and staged < 0.9 * alone


@pytest.fixture
def lm(family):
    return family.packed("lm")


@torch.no_grad()
def test_what_is_known_in_advance_changes_no_drawn_tree(family, lm):
    text, drafter, trees = family.texts[0][0], lm, []
    for early in False, True:
        state, own = drafter.new_state(Origin()), []
        budget = Budget(8, draw=Draw(1.0, 0, np.random.default_rng(0)))
        for length in range(len(text) - 20, len(text), 2):
            drafter.observe([state], [Verified(text[:length], torch.empty(0))])
            kept = len(state.known)
            [tree] = drafter.propose([state], [budget])
            own.append((replace(tree, proposals={}), kept))
            list(drafter.draft_ahead([state] * early))
        trees.append(own)
    for (late, _), (early, _) in zip(*trees, strict=True):
        assert (late.tokens, late.parents) == (early.tokens, early.parents)
        assert late.chances == pytest.approx(early.chances, rel=1e-3)
    assert sum(kept for _, kept in trees[1]) > sum(kept for _, kept in trees[0]) + 10


def test_drafts_made_during_verification_are_used_and_change_no_token(family, prompts, monkeypatch):
    monkeypatch.setattr(ahead, "spare_cores", lambda: 1)
    found, draft = {}, ahead._draft
    for early in False, True:
        passes = counted(drafter := copy_of(family.target, min_gain=0))
        engine = Engine(family.target, EngineConfig(budget=2, branches=1, draft_ahead=early))
        # As if the target's pass always took longer than the search.
        monkeypatch.setattr(ahead, "_draft", lambda own, _: draft(own, threading.Event()))
        request = tiny.finish(engine, prompts[0], tiny.greedy(40), drafter)
        found[early] = request.text, request.accepted, passes.count(threading.current_thread())
        assert drafter.kv_cache.pool.free == drafter.kv_cache.pool.size
    assert found[True][:2] == found[False][:2] and found[True][0] == family.texts[0][0]
    assert found[True][2] < 0.75 * found[False][2]

    monkeypatch.setattr(ahead, "_draft", draft)  # and now it is stopped wherever it is
    requests = contract.run(drafter, prompts, budget=5, draft_ahead=True)
    assert [request.text for request in requests] == [text for text, _ in family.texts[:4]]


def test_a_broken_drafter_that_fails_ahead_costs_only_drafts(family, prompts, monkeypatch, caplog):
    monkeypatch.setattr(ahead, "spare_cores", lambda: 1)
    drafter = family.packed("lm")
    monkeypatch.setattr(drafter, "draft_ahead", lambda states: 1 / 0)
    [request] = contract.run(drafter, prompts[:1], budget=5, draft_ahead=True)
    assert request.text == family.texts[0][0] and "decoding goes on plain" in caplog.text
    assert drafter.kv_cache.pool.free == drafter.kv_cache.pool.size


def test_with_no_spare_core_nothing_is_drafted_ahead(family, prompts, monkeypatch, caplog):
    monkeypatch.setattr(ahead, "spare_cores", lambda: 0)
    passes = counted(drafter := family.load("lm"))
    contract.run(drafter, prompts[:1], tiny.greedy(8), budget=5, draft_ahead=True)
    assert set(passes) == {threading.current_thread()} and "no core is spare" in caplog.text


def test_only_an_lm_that_takes_a_pass_per_depth_can_be_named_before_a_stage(family):
    def named(large):
        return find_drafter(f"{large}@lookup:longest_match=3", family.target, None)

    staged = named(family.checkpoint("lm"))
    assert (staged.kind, staged.parts[1].config.longest_match) == ("lm@lookup", 3)
    for large in "suffix", family.checkpoint("eagle3"), family.checkpoint("lm:parallel"):
        with pytest.raises(UserError, match="cannot be drafted for by lookup"):
            named(large)


def test_a_server_swaps_in_a_champion_that_has_a_stage(family, route):
    watcher = RegistryWatcher("champion@lookup", family.target, route, LearnConfig())
    assert watcher.champion().kind == "lookup"
    route.promote(version := register(route, family.checkpoint("lm"), kind="lm"))
    watcher.poll()
    assert (watcher.champion().kind, watcher.champion().version) == ("lm@lookup", version)
