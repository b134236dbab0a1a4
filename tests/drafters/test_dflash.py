"""What `dflash` has beyond the contract: its compiled search, its extra losses and its refusals."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.trained.dflash import DFlash
from draftloop.drafters.tree import Budget, Draw
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.registry.portable import export_drafter
from draftloop.registry.portable.fitting import as_served, check_swappable
from tests.train.gradients import random_drafter, random_samples

pytestmark = pytest.mark.xdist_group("family")


def trees(drafter, sample, budget):
    drafter.tree_policy = replace(drafter.tree_policy, min_gain=0)
    for length in range(sample.prompt_length + 1, sample.prompt_length + 30, 3):
        state = drafter.new_state(Origin())
        drafter.observe([state], [Verified(sample.text[:length], sample.taps[: length - 1])])
        [tree] = drafter.propose([state], [budget])
        tree.check(budget, drafter.target.shape.vocab)
        yield tree


def chances_by_path(tree):
    paths = (tuple(tree.tokens[at] for at in tree.path(node)) for node in range(len(tree)))
    return dict(zip(paths, tree.chances, strict=True))


@pytest.mark.parametrize("name", ["dflash", "dflash:refined"])
@pytest.mark.parametrize(
    "budget", [Budget(11), Budget(64), Budget(9, branches=1), Budget(20, 0.05)]
)
def test_the_compiled_search_finds_what_the_plain_one_finds(family, name, budget):
    compiled, plain = family.packed(name), family.packed(name)
    assert compiled._search and bool(compiled._block) == (name == "dflash")
    plain._search = plain._block = None
    sample, deepest = family.samples(plain.taps)[0], 0
    for ours, theirs in zip(
        trees(compiled, sample, budget), trees(plain, sample, budget), strict=True
    ):
        own, other = chances_by_path(ours), chances_by_path(theirs)
        shared = own.keys() & other.keys()
        assert [own[x] for x in shared] == pytest.approx([other[x] for x in shared], rel=5e-3)
        # Each skips a node that is unlikely to pay, and they judge that at different moments.
        assert sum(own[x] for x in shared) > 0.97 * sum(other.values())
        deepest = max(deepest, *map(len, shared))
    assert deepest > compiled.config.block_size


def test_a_request_that_samples_gets_drawn_drafts(family):
    drafter, budget = family.packed("dflash"), Budget(6, draw=Draw(1, 0, np.random.default_rng(0)))
    sample = family.samples(drafter.taps)[0]
    for drawn, best in zip(
        trees(drafter, sample, budget), trees(drafter, sample, Budget(1)), strict=True
    ):
        assert drawn.proposals[-1].tokens[0] == best.tokens[0]


@pytest.mark.parametrize("length", [2, 12])
def test_a_relaxed_rule_alone_says_when_a_chain_is_long_enough(target, length):
    drafter = random_drafter(target, "dflash:path")
    drafter.pack(target.kernels)
    assert drafter._search
    sample, state = random_samples(target, drafter.taps)[0], drafter.new_state(Origin())
    drafter.observe([state], [Verified(sample.text, sample.taps)])
    budget = Budget(16, branches=1, until=lambda chain: len(chain) == length)
    assert len(drafter.propose([state], [budget])[0]) == length


def test_broken_weights_give_no_drafts(family):
    drafter = family.load("dflash")
    drafter.path.code_norm.weight.data.fill_(torch.nan)
    drafter.pack(family.target.kernels)
    assert not any(trees(drafter, family.samples(drafter.taps)[0], Budget(5)))


@torch.no_grad()
def test_the_default_also_has_the_loss_of_its_export(target):
    both = random_drafter(target, "dflash:path")
    both.config = replace(both.config, block_size=2)
    both, samples = both.with_vocabulary(3 * torch.arange(40)), random_samples(target, both.taps)
    alone, export = (
        both.with_vocabulary(3 * torch.arange(40), export_weight=0),
        as_served(both, 1, False),
    )
    whole, own, bare = (float(x(x.prepare(samples))[0]) for x in (both, alone, export))
    assert whole == pytest.approx(own + both.config.export_weight * bare, rel=1e-4)


def test_a_token_that_glancing_reveals_is_the_true_one_and_is_not_scored(target):
    drafter = random_drafter(target, "dflash:refined")
    batch = drafter.prepare(random_samples(target, drafter.taps))
    masked, (_, layers) = drafter._masked(batch.paths[0]), drafter._over_text(batch)
    torch.manual_seed(0)
    tokens, glanced = drafter._glance(masked, layers, batch)
    assert 0.3 < (tokens != masked)[:, 1:-1].float().mean() < 0.6
    for row, slot in (tokens != masked).nonzero().tolist():
        assert tokens[row, slot] == batch.paths[slot, row]
        assert not glanced.counted[slot - 1, (row + slot - 1) % len(tokens)]
    assert torch.equal(glanced.counted[2:], batch.counted[2:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"path_width": 16, "correction_rank": 8}, "correction_rank: .* path_width"),
        ({"path_width": 6}, "path_width: .* multiple of 4"),
        ({"from_anchor": True, "passes": 2}, "passes: .* from_anchor"),
        ({"glancing": 0.5, "block_size": 2}, "glancing: .* block_size"),
        ({"correction": "tables", "correction_rank": 8}, "correction: only an import"),
    ],
)
def test_options_that_do_not_go_together_are_refused_by_name(target, options, cause):
    with pytest.raises(UserError, match=cause):
        DFlash.untrained(target, DFlash.Config(**options), random_samples(target, (2, 3, 4)))


def test_a_dspark_is_not_swapped_into_a_server(target):
    check_swappable(random_drafter(target, "dflash:path"))
    with pytest.raises(UserError, match="option correction_rank"):
        check_swappable(random_drafter(target, "dflash:maps"))


@pytest.mark.parametrize(
    ("case", "number"),
    [("dflash", 1), ("dflash:dspark", 1), ("dflash:maps", 2), ("dflash:path", 2)],
)
def test_only_a_dflash_with_newer_arithmetic_is_stored_in_format_2(target, case, number, tmp_path):
    save_drafter(random_drafter(target, case), tmp_path)
    manifest = json.loads((tmp_path / "config.json").read_text())
    assert (manifest["draftloop_format"], "passes" in manifest["options"]) == (number, number == 2)
    assert load_drafter(tmp_path, target).kind == "dflash"


def test_a_dflash_that_glances_can_be_served_with_one_draft_token(target):
    assert as_served(random_drafter(target, "dflash:refined"), 1, False).slots == 1


def test_an_export_says_how_to_train_without_each_option_that_it_leaves_out(target, tmp_path):
    notes = export_drafter(random_drafter(target, "dflash:refined"), tmp_path / "out", "vllm").notes
    assert all(f"training.options.{x}." in " ".join(notes) for x in ("path_width=0", "passes=1"))
