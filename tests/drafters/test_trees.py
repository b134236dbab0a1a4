import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.parts.tree_policy import Growth
from draftloop.drafters.training_free.lookup import Lookup, match_lengths
from draftloop.drafters.tree import ROOT, Budget, Draw


def look_up(target, text, budget):
    drafter = Lookup(target)
    state = drafter.new_state(Origin())
    drafter.observe([state], [Verified(text, None)])
    return drafter.propose([state], [Budget(budget)])[0]


def test_lookup_continues_the_longest_match_first(target):
    tree = look_up(target, [1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3], 2)
    assert (tree.tokens, tree.parents) == ([4, 5], [ROOT, 0])


def test_lookup_branches_where_the_text_did(target):
    tree = look_up(target, [1, 2, 1, 3, 4, 1], 2)
    assert (tree.tokens, tree.parents) == ([2, 3], [ROOT, ROOT])


def test_lookup_proposes_nothing_after_a_new_token(target):
    assert len(look_up(target, [1, 2, 3], 5)) == 0


def test_a_confident_tree_grows_deep():
    growth = Growth(Budget(3), min_gain=0.1)
    while growth.frontier:
        growth.extend([[1, 2]] * len(growth.frontier), [[0.95, 0.01]] * len(growth.frontier))
    assert growth.result().parents == [ROOT, 0, 1]


def test_a_doubtful_tree_stays_wide_and_costs_no_second_pass():
    growth = Growth(Budget(3), min_gain=0.1)
    growth.extend([[1, 2, 3]], [[0.2, 0.15, 0.1]])
    assert growth.frontier == []
    assert growth.result().parents == [ROOT] * 3


def test_no_pass_is_spent_below_the_floor():
    growth = Growth(Budget(8, floor=0.6), min_gain=0.1)
    growth.extend([[1, 2]], [[0.8, 0.1]])
    assert growth.frontier == []


@given(text=st.lists(st.integers(0, 2), min_size=1, max_size=30), longest=st.integers(1, 6))
def test_a_match_length_counts_the_tokens_that_repeat_the_end(text, longest):
    expected = [
        max(n for n in range(min(at, longest) + 1) if text[at - n : at] == text[len(text) - n :])
        for at in range(len(text))
    ]
    assert match_lengths(np.array(text), longest).tolist() == expected


def test_drawn_children_differ_and_their_chances_do_not_tell_which_they_are():
    trees = []
    for seed in range(20):
        growth = Growth(Budget(2, draw=Draw(1.0, 0, np.random.default_rng(seed))), min_gain=0.1)
        growth.extend([[1, 2, 3]], [[0.5, 0.3, 0.2]])
        trees.append(growth.result())
    assert len({tuple(tree.tokens) for tree in trees}) > 3
    assert all(len(set(tree.tokens)) == 2 and tree.chances == trees[0].chances for tree in trees)
