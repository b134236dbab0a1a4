import pytest
import torch
from safetensors.torch import load_file

from draftloop.drafters.base import Origin, Verified
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.drafters.tree import Budget
from draftloop.errors import UserError
from draftloop.registry.checkpoint import load_drafter, save_drafter


@pytest.fixture
def drafter(checkpoint, target):
    return load_drafter(checkpoint, target)


def test_the_checkpoint_has_the_names_that_other_engines_read(checkpoint, target):
    tensors = load_file(checkpoint / "model.safetensors")
    layer = ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    layer += [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    standard = {f"midlayer.{name}.weight" for name in layer}
    standard |= {"fc.weight", "norm.weight", "lm_head.weight", "d2t", "t2d"}
    ours = {"copy_head.weight", "copy_head.bias", "tap_scale", "aligner.weight"}
    assert set(tensors) == standard | ours
    assert tensors["fc.weight"].shape == (32, 96)
    assert tensors["midlayer.self_attn.q_proj.weight"].shape == (64, 64)

    tokens = torch.arange(len(tensors["d2t"])) + tensors["d2t"]
    assert len(tokens) < target.shape.vocab
    assert torch.equal(tokens, tensors["t2d"].nonzero()[:, 0])
    assert torch.equal(tensors["lm_head.weight"], target.head_weight[tokens])


def test_the_stored_fc_applies_to_raw_taps_and_saving_changes_nothing(drafter, samples, tmp_path):
    drafter.fuse.tap_scale[::2] *= 4
    save_drafter(drafter, tmp_path / "first")
    taps, stored = samples[0].taps, load_file(tmp_path / "first" / "model.safetensors")
    expected = taps.flatten(1).float() @ stored["fc.weight"].float().T
    torch.testing.assert_close(drafter.fuse(taps), expected)
    save_drafter(load_drafter(tmp_path / "first", drafter.target), tmp_path / "second")
    manifests = {(tmp_path / name / "config.json").read_text() for name in ("first", "second")}
    assert len(manifests) == 1


def test_it_drafts_tokens_outside_its_vocabulary_from_the_requests_text(drafter, target):
    drafter.head.copy_head.bias.data[-1] = 20  # trust a match of full length
    drafter.pack(target.kernels)
    rare = (~drafter.head.t2d[:256]).nonzero()[:5, 0].tolist()
    text, state = [*rare * 3, *rare[:2]], drafter.new_state(Origin())
    with torch.no_grad():
        drafter.observe([state], [Verified(text, torch.zeros(len(text) - 1, 3, 32))])
        [tree] = drafter.propose([state], [Budget(8)])
    assert tree.tokens[:3] == rare[2:]


@pytest.mark.parametrize("seed", range(4))
def test_the_shortlist_kernel_grows_the_trees_that_pytorch_does(drafter, target, seed):
    drafter.pack(target.kernels)
    noise = torch.Generator().manual_seed(seed)
    words = torch.randint(256, (6,), generator=noise)
    texts = [words[torch.randint(6, (size,), generator=noise)].tolist() for size in (2, 40)]
    news = [Verified(text, torch.randn(len(text) - 1, 3, 32, generator=noise)) for text in texts]

    def trees():
        states = [drafter.new_state(Origin()) for _ in texts]
        with torch.no_grad():
            drafter.observe(states, news)
            return drafter.propose(states, [Budget(12), Budget(20)])

    assert drafter.head.shortlist is not None
    found, drafter.head.shortlist = trees(), None
    for tree, expected in zip(found, trees(), strict=True):
        assert (tree.tokens, tree.parents) == (expected.tokens, expected.parents)
        assert tree.chances == pytest.approx(expected.chances, rel=1e-3)


@pytest.mark.parametrize("taps", [(3, 2), (1, 8), (-1,), (2, 2)])
def test_impossible_taps_are_refused(target, taps):
    with pytest.raises(UserError, match="0 to 7"):
        Eagle3.taps_for(target.shape, Eagle3.Config(taps=taps))
