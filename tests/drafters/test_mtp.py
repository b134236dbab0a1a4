"""A target's own MTP head drafts as it was shipped, goes on learning, and leaves again."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftloop import LLM
from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.trained.mtp import Mtp
from draftloop.drafters.tree import Budget
from draftloop.engine.replay import replay, tokens_per_step
from draftloop.errors import UserError
from draftloop.pipelines.import_drafter import register_imported
from draftloop.registry.portable import export_drafter, import_drafter
from draftloop.registry.resolve import find_drafter, open_target
from draftloop.train.trainer import Trainer, first_taps
from tests import tiny
from tests.drafters.mtp_heads import MTP_TARGETS, their_chain, write_with_mtp

both = pytest.mark.parametrize("name", MTP_TARGETS)
pytestmark = pytest.mark.xdist_group("family")


@pytest.fixture
def family(mtp_families, name):
    return mtp_families[name]


@torch.no_grad()
def assert_drafts_as(drafter, head_folder, family):
    drafter.pack(family.target.kernels)
    drafter.tree_policy = replace(drafter.tree_policy, min_gain=0)
    for sample in family.samples(drafter.taps)[:2]:
        state = drafter.new_state(Origin())
        drafter.observe([state], [Verified(sample.text, sample.taps)])
        [tree] = drafter.propose([state], [Budget(3, branches=1)])
        tokens, chances = their_chain(family.target.source.folder, head_folder, sample.text, 3)
        assert tree.tokens == tokens
        assert tree.chances == pytest.approx(np.cumprod(chances), rel=0.05)


@both
def test_it_drafts_what_the_shipped_head_computes(family):
    assert_drafts_as(Mtp.shipped(family.target), family.target.source.folder, family)


@both
def test_an_untrained_export_has_the_very_tensors_that_were_shipped(family, tmp_path):
    exported = export_drafter(Mtp.shipped(family.target), tmp_path / "out", "vllm")
    shipped = load_file(family.target.source.folder / "model.safetensors")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert written.keys() == {name for name in shipped if name.startswith("mtp.")}
    assert all(torch.equal(x.float(), shipped[name].float()) for name, x in written.items())
    assert '"method": "mtp"' in exported.command


@both
def test_what_it_has_learned_is_exported_and_imported(family, name, tmp_path):
    export_drafter(family.load(name), folder := tmp_path / "out", "vllm")
    imported, shipped = import_drafter(str(folder), family.target)[0], Mtp.shipped(family.target)
    assert_drafts_as(imported, folder, family)
    shipped.pack(family.target.kernels)
    before, after = (
        tokens_per_step([replay(drafter, x, Budget(4)) for x in family.samples(shipped.taps)[:8]])
        for drafter in (shipped, imported)
    )
    assert after > 1.1 * before


@both
def test_training_starts_from_the_shipped_head(family, name):
    shipped = Mtp.shipped(family.target)
    started = Trainer(family.target, family.samples(shipped.taps), family.recipe(name)).drafter
    torch.testing.assert_close(started.head_tensors(), shipped.head_tensors(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["mtp"])
def test_it_serves_by_name_and_can_be_registered_to_learn_on(family, config):
    config = replace(config, target=family.target.source.name)
    plain, fast = (
        LLM(config.target, drafter, home=config.home).generate("a cat", max_tokens=20)[0]
        for drafter in ("none", "mtp")
    )
    assert fast.tokens == plain.tokens
    assert fast.speculation["drafted"]
    assert register_imported(config, "mtp").champion
    champion = find_drafter("champion", family.target, open_target(config)[1])
    assert_drafts_as(champion, family.target.source.folder, family)


def test_experts_that_are_stored_apart_are_the_same_head(mtp_families, tmp_path):
    family, folder = mtp_families["mtp:experts"], tmp_path / "apart"
    weights = write_with_mtp(folder, **MTP_TARGETS["mtp:experts"]) / "model.safetensors"
    tensors, owner = load_file(weights), "mtp.layers.0.mlp.experts"
    gates, ups = tensors.pop(f"{owner}.gate_up_proj").chunk(2, 1)
    for part, each in ("gate", gates), ("up", ups), ("down", tensors.pop(f"{owner}.down_proj")):
        tensors |= {f"{owner}.{at}.{part}_proj.weight": x.clone() for at, x in enumerate(each)}
    save_file(tensors, weights, {"format": "pt"})
    assert_drafts_as(Mtp.shipped(tiny.load(folder)), family.target.source.folder, family)


def test_biases_do_not_get_the_offset_of_the_gains(tmp_path):
    write_with_mtp(tmp_path, **MTP_TARGETS["mtp"] | {"attention_bias": True})
    ours = Mtp.shipped(tiny.load(tmp_path)).state_dict()
    stored = load_file(tmp_path / "model.safetensors")
    for name, offset in ("layers.0.self_attn.k_proj.bias", 0), ("pre_fc_norm_hidden.weight", 1):
        assert torch.equal(ours[name], stored[f"mtp.{name}"].float() + offset)


@pytest.mark.parametrize("name", ["mtp"])
def test_a_target_with_no_head_is_refused_before_any_training(family, name, target, tmp_path):
    with pytest.raises(UserError, match=r"MTP head of a Qwen3\.5 model, and this is a 'llama'"):
        first_taps(family.recipe(name), target)
    bare = tiny.write_target(tmp_path / "bare", **MTP_TARGETS[name])
    with pytest.raises(UserError, match=r"lack the tensor mtp\.fc\.weight.*Distill an eagle3"):
        first_taps(family.recipe(name), tiny.load(bare))
    deep = tiny.write_target(tmp_path / "deep", **MTP_TARGETS[name] | {"mtp_num_hidden_layers": 2})
    with pytest.raises(UserError, match="its MTP head has 2 layers"):
        first_taps(family.recipe(name), tiny.load(deep))
