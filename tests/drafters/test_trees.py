from draftloop.drafters.base import Verified
from draftloop.drafters.growth import Growth
from draftloop.drafters.lookup import Lookup
from draftloop.drafters.tree import ROOT


def look_up(target, text, budget):
    drafter = Lookup(target)
    state = drafter.new_state()
    drafter.observe([state], [Verified(text, None)])
    return drafter.propose([state], [budget])[0]


def test_lookup_continues_the_longest_match_first(target):
    tree = look_up(target, [1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3], 2)
    assert (tree.tokens, tree.parents) == ([4, 5], [ROOT, 0])


def test_lookup_branches_where_the_text_did(target):
    tree = look_up(target, [1, 2, 1, 3, 4, 1], 2)
    assert (tree.tokens, tree.parents) == ([2, 3], [ROOT, ROOT])


def test_lookup_proposes_nothing_after_a_new_token(target):
    assert len(look_up(target, [1, 2, 3], 5)) == 0


def test_a_confident_tree_grows_deep():
    growth = Growth(budget=3, min_gain=0.1)
    while growth.frontier:
        growth.extend([[1, 2]] * len(growth.frontier), [[0.95, 0.01]] * len(growth.frontier))
    assert growth.result().parents == [ROOT, 0, 1]


def test_a_doubtful_tree_stays_wide_and_costs_no_second_pass():
    growth = Growth(budget=3, min_gain=0.1)
    growth.extend([[1, 2, 3]], [[0.2, 0.15, 0.1]])
    assert growth.frontier == []
    assert growth.result().parents == [ROOT] * 3
