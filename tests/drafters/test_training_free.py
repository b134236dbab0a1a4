"""The kinds that remember one request for the next, and those that learn within one."""

import numpy as np
import pytest

from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.hybrid import hybrid_of
from draftloop.drafters.kinds import kind_named
from draftloop.drafters.training_free.lookahead import Lookahead
from draftloop.drafters.training_free.lookup import Lookup
from draftloop.drafters.training_free.suffix import Suffix
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from tests import tiny

remembering = pytest.mark.parametrize("kind", ["suffix", "recycle", "suffix+recycle"])


class Asker:
    def __init__(self, target, kind):
        self.engine, self.drafter = Engine(target, EngineConfig(budget=6)), kind_named(kind)(target)
        self.prompt = tiny.encode(target, "the owl")
        self.cold = self.steps(store=False)

    def request(self, **origin):
        return self.engine.request(
            self.prompt, tiny.greedy(40), self.drafter, origin=Origin(**origin)
        )

    def steps(self, **origin):
        [request] = self.engine.run([self.request(**origin)])
        return request.steps


@remembering
def test_an_answer_helps_its_own_route_and_only_if_it_may_be_stored(target, kind):
    asker = Asker(target, kind)
    assert asker.steps(route="a") == asker.cold
    assert asker.steps(route="b") == asker.steps(store=False) == asker.cold
    assert asker.steps(route="a") < 0.7 * asker.cold


@pytest.mark.parametrize("kind", ["suffix", "recycle"])
def test_forgetting_takes_one_users_answers_even_those_under_way(target, kind):
    asker = Asker(target, kind)
    asker.steps(route="a", user="ann")
    asker.steps(route="b", user="bob")
    asker.engine.add(asker.request(route="a", user="ann"))
    asker.engine.step()
    asker.engine.forget(lambda origin: origin.user == "ann", [asker.drafter])
    list(asker.engine.run([]))
    assert asker.steps(route="a") == asker.cold > asker.steps(route="b")


def test_the_suffix_index_drops_its_oldest_answers(target):
    drafter = Suffix(target, Suffix.Config(max_tokens=20))
    for first in range(0, 100, 10):
        drafter.remember(Origin(), [first, first + 1, first + 2, first + 3], None)
    known = [first for first in range(0, 100, 10) if drafter.shares(np.array([first]), Origin())]
    assert known == [60, 70, 80, 90]
    assert not drafter.shares(np.array([83]), Origin())  # no answer runs on into the next


def test_a_longer_match_outweighs_a_frequent_short_one(target):
    drafter = Suffix(target)
    for answer in ([1, 2, 3, 4, 5, 6], *[[9, 4, 5, 7]] * 20):
        drafter.remember(Origin(), answer, None)
    shares = drafter.shares(np.array([1, 2, 3, 4, 5]), Origin())
    assert shares[6] > shares[7]


def test_jacobi_iteration_drafts_tokens_that_the_text_has_never_held(target, samples):
    prompts = [sample.text[: sample.prompt_length] for sample in samples[:12]]
    drafter = Lookahead(target)
    with_window = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=15)
    drafter.top_tokens = 0
    without = tiny.run(target, prompts, tiny.greedy(40), drafter, budget=15)
    assert sum(r.steps for r in with_window) < sum(r.steps for r in without)


def test_a_hybrid_learns_which_part_to_believe(target):
    def claiming(token, chance):
        propose = lambda self, states, budgets: [Tree([token], [ROOT], [chance])]  # noqa: E731
        return type("Fixed", (Lookup,), {"propose": propose})

    drafter = hybrid_of(claiming(1, 0.95), claiming(2, 0.3))(target)
    state, firsts = drafter.new_state(Origin()), []
    for length in range(1, 80):
        drafter.observe([state], [Verified([2] * length, np.empty((1, 0)))])
        firsts += drafter.propose([state], [Budget(1)])[0].tokens
    assert (firsts[0], firsts[-1]) == (1, 2)
