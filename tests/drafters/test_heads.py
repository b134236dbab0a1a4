"""What the options of medusa and kangaroo add to the contract."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from draftloop.config import TrainingConfig
from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.parts.exit_choice import ExitChoice
from draftloop.drafters.training_free.routes import share_remembered
from draftloop.drafters.tree import Budget
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.registry.portable import export_drafter
from draftloop.train.trainer import first_taps
from tests import tiny
from tests.train.gradients import random_drafter, random_samples

pytestmark = pytest.mark.xdist_group("family")


def with_options(family, name, **options):
    trained = family.load(name)
    drafter = type(trained)(family.target, replace(trained.config, **options))
    drafter.load_tensors(trained.tensors())
    drafter.tree_policy = replace(drafter.tree_policy, min_gain=0)
    drafter.pack(family.target.kernels)
    return drafter


def test_with_attention_the_first_head_depends_on_the_last(target):
    for name, depends in ("medusa", False), ("medusa:amphista", True):
        drafter = random_drafter(target, name)
        drafter.outputs(drafter.prepare(random_samples(target, drafter.taps)))[0].sum().backward()
        gradient = drafter.head.blocks[-1].layers[0].linear.weight.grad
        assert (gradient is not None and bool(gradient.any())) == depends


def test_rescoring_learns_only_from_its_routes_answers_that_may_be_kept(family):
    keepers, engine = {}, Engine(family.target, EngineConfig(budget=6))
    share_remembered(drafter := family.packed("medusa:ngram"), keepers)
    text, length = family.texts[0]

    def accepted(drafter, **origin):
        asked = text[:length], tiny.greedy(40), drafter
        return tiny.finish(engine, *asked, origin=Origin(**origin)).accepted

    fresh = accepted(drafter, route="a", store=False)
    assert accepted(drafter, route="a", salted=True) == fresh
    assert accepted(drafter, route="a", user="ann") == fresh
    assert len(helped := accepted(drafter, route="a", store=False)) < len(fresh)
    assert accepted(drafter, route="b", store=False) == fresh

    share_remembered(newer := family.packed("medusa:ngram"), keepers)
    engine.forget(lambda origin: origin.user == "bob", keepers.values())
    assert accepted(newer, route="a", store=False) == helped
    engine.forget(lambda origin: origin.user == "ann", keepers.values())
    assert accepted(newer, route="a", user="ann") == fresh
    engine.forget(lambda origin: origin.user == "ann", [newer])
    assert accepted(newer, route="a", store=False) == fresh


def test_an_export_says_that_it_does_not_rescore(family, tmp_path):
    exported = export_drafter(family.load("medusa:ngram"), tmp_path / "out", "vllm")
    assert any("without the option ngram" in note for note in exported.notes)


@pytest.mark.parametrize(
    ("rates", "best"), [((0.6, 0.6), 0), ((0.6, 0.7), 0), ((0.2, 0.9), 1), ((0.0, 0.0), 0)]
)
def test_a_deeper_exit_is_chosen_only_while_it_pays_for_its_layers(rates, best):
    choice, noise = ExitChoice((2, 8), 32), np.random.RandomState(0)
    assert choice.best() == 0
    choice.add(np.tile([best == 1, best == 0], (500, 1)))  # the past, when the other was better
    assert choice.best() != best
    choice.add(noise.permutation(np.arange(400)[:, None] < 400 * np.array(rates)))
    assert choice.best() == best


def test_requests_that_change_exits_draft_as_each_exit_would_alone(family):
    name, budgets, order = "kangaroo:exits", [Budget(5)] * 2, cycle([0, 2, 0, 1, 2, 0, 0])
    drafter = with_options(family, name)
    fixed = [with_options(family, name, fixed_exit=layer) for layer in drafter.taps]
    samples, states = family.samples(drafter.taps)[:2], [drafter.new_state(Origin()) for _ in "ab"]
    seen, used, verdicts = [0, 0], set(), []
    for state in states:
        state.choice.best, state.choice.add = order.__next__, verdicts.append

    def tree_of(other, sample, length):
        state = other.new_state(Origin())
        other.observe([state], [Verified(sample.text[:length], sample.taps[: length - 1])])
        return other.propose([state], budgets[:1])[0]

    hits = 0
    for step in range(8):
        ends = [sample.prompt_length + 1 + 2 * step for sample in samples]
        spans = zip(samples, seen, ends, strict=True)
        drafter.observe(states, [Verified(x.text[:b], x.taps[a : b - 1]) for x, a, b in spans])
        seen, trees = [end - 1 for end in ends], drafter.propose(states, budgets)
        for state, sample, end, tree in zip(states, samples, ends, trees, strict=True):
            alone = tree_of(fixed[state.exit], sample, end)
            assert (tree.tokens, tree.parents) == (alone.tokens, alone.parents)
            assert tree.chances == pytest.approx(alone.chances, rel=1e-2)
            used.add(state.exit)
        if step:  # the last verdict is on the second request's newest token
            drafts = [tree_of(other, sample, end - 1).tokens[0] for other in fixed]
            assert verdicts[-1][-1].tolist() == [x == sample.text[end - 1] for x in drafts]
            hits += verdicts[-1][-1].sum()
    assert used == {0, 1, 2} and hits and len(verdicts) == 2 * 7


def test_every_exit_learns_to_draft(family):
    drafters = [with_options(family, "kangaroo:exits", fixed_exit=layer) for layer in (2, 6)]
    samples = family.samples(drafters[0].taps)[:6]
    shallow, deep = (tokens_per_step([replay(d, x, Budget(4)) for x in samples]) for d in drafters)
    assert min(shallow, deep) > 2


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("medusa", {"ngram": 1}, "ngram: one token has no context"),
        ("hydra", {"short_range": 9}, "short_range"),
        ("kangaroo", {"deeper_exits": [2]}, "deeper_exits: give ascending"),
        ("kangaroo", {"deeper_exits": [8]}, "deeper_exits: .* up to 7"),
        ("kangaroo", {"deeper_exits": [4], "fixed_exit": 3}, r"fixed_exit: .*\[2, 4\]"),
        ("gumiho", {"taps": [9]}, "taps: give ascending"),
    ],
)
def test_a_bad_option_is_refused_by_name_before_training(target, kind, options, cause):
    with pytest.raises(UserError, match=cause):
        first_taps(TrainingConfig(kind=kind, options=options), target)
