"""Models with recurrent layers, beyond the contract: their checkpoints, kernel and training."""

import json
import logging
import shutil

import pytest
import torch

from draftloop.check.proofs import Proofs, Skipped
from draftloop.data.recorder import answer, reread
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.kernels.cpu import recurrence
from tests import tiny
from tests.models.families import NATIVE
from tests.models.test_checkpoints import edit_config, take_tensors, write
from tests.models.test_contract import assert_agrees_with_transformers, assert_drafts_change_no_bit
from tests.quantized import LAYERS, OUTER


def written(folder, name, **changes):
    return tiny.write_target(folder, **{"num_hidden_layers": 2} | NATIVE[name] | changes)


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("qwen3_5", "c736025c4eaabb8a1d945fc550d02d5b"),
        ("qwen3_5_moe", "e40ff782cac44af1a256fcf256d36ad4"),
        ("granitemoehybrid", "fc5a442c71fd773b1277b2d147bd9bc9"),
    ],
)
def test_it_keeps_the_fingerprint_that_it_had_when_only_vllm_ran_it(tmp_path, name, released):
    source = tiny.load(written(tmp_path, name)).source
    assert (source.native, source.refusal, source.fingerprint) == (True, None, released)


def test_training_needs_no_shard_of_layers_and_an_mtp_head_goes_unused(tmp_path):
    tensors = take_tensors(original := written(tmp_path / "original", "qwen3_5"))
    folder = shutil.copytree(original, tmp_path / "sharded")
    write(original / "model.safetensors", tensors)
    tensors |= {
        "mtp.fc.weight": torch.ones(32, 64),
        "mtp.layers.0.mlp.up_proj.weight": torch.ones(1),
    }
    places = {name: LAYERS if ".layers." in name else OUTER for name in tensors}
    for shard in OUTER, LAYERS:
        write(folder / shard, {name: x for name, x in tensors.items() if places[name] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_agrees_with_transformers(whole := tiny.load(folder), original)
    (folder / LAYERS).unlink()
    partial, states = tiny.load(folder), torch.randn(3, 32)
    assert partial.source.fingerprint == whole.source.fingerprint
    assert torch.equal(partial.logits(partial.normed(states)), whole.logits(whole.normed(states)))
    with pytest.raises(UserError, match=f"its file {LAYERS} is missing"):
        partial.load()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"linear_conv_kernel_dim": 3}, r"conv1d.weight is \(192, 1, 4\), and its config says"),
        ({"attention_bias": True}, "lack the tensor model.layers.1.self_attn.q_proj.bias"),
        ({"linear_num_key_heads": 3}, "puts 4 heads in 3 groups"),
        ({"hidden_act": "gelu"}, "linear_attention layers.*--backend vllm"),
    ],
)
def test_a_hybrid_that_would_be_misread_is_refused(tmp_path, changes, cause):
    edit_config(written(tmp_path, "qwen3_5_moe_text"), **changes)
    with pytest.raises(UserError, match=cause):
        tiny.load(tmp_path).load()


def test_a_hybrid_of_another_family_is_refused_by_name(tmp_path):
    edit_config(written(tmp_path, "qwen3_5_moe_text"), model_type="qwen3_next", architectures=None)
    with pytest.raises(UserError, match=r"'qwen3_next'.*linear_attention layers.*--backend vllm"):
        tiny.load(tmp_path).load()


def test_several_recurrent_layers_keep_their_states_apart_with_or_without_int8(tmp_path):
    kinds = ["linear_attention", "linear_attention", "full_attention"] * 2
    folder = written(tmp_path, "qwen3_5_moe", num_hidden_layers=6, layer_types=kinds)
    assert_agrees_with_transformers(tiny.load(folder), folder)
    assert_drafts_change_no_bit(tiny.load(folder, quantization="int8"))


def test_heads_of_an_odd_size_run_on_the_reference_and_are_not_called_exact(tmp_path):
    target = tiny.load(written(tmp_path, "mamba2", state_size=24))
    assert_agrees_with_transformers(target, tmp_path)
    assert "recurrent layers run in plain PyTorch" in target.inexact_because


def test_a_wrong_recurrence_is_switched_off_with_one_warning(tmp_path, monkeypatch, caplog):
    def forgetful(layer, inputs, states, *rest, right=recurrence._scan):
        right(layer, inputs, states.copy(), *rest)

    monkeypatch.setattr(recurrence, "_scan", forgetful)
    with caplog.at_level(logging.WARNING):
        assert_agrees_with_transformers(target := tiny.load(written(tmp_path, "mamba2")), tmp_path)
    assert caplog.text.count("its recurrence differs") == 1
    assert target.inexact_because


@pytest.mark.parametrize("name", ["qwen3_5_moe", "mamba2", "gemma3_text"])
def test_rereading_a_text_gives_the_hidden_states_that_were_captured(tmp_path, name):
    engine = Engine(tiny.load(written(tmp_path, name)), EngineConfig(prefill_rows=24))
    [(_, captured)] = answer(engine, [[*range(40)]], tiny.greedy(30), (0, 1))
    for _ in "reused", "computed":
        [again] = reread(engine, [(captured.text, 40)], (0, 1))
        assert torch.equal(again.taps, captured.taps) and torch.equal(again.hidden, captured.hidden)
        engine.forget(lambda origin: True, [])


def test_check_passes(tmp_path):
    proofs = Proofs(tiny.load(written(tmp_path, "qwen3_5_moe")), EngineConfig(), None).all()
    with pytest.raises(Skipped):
        proofs.pop("CUDA graphs")()
    found = {name: proof() for name, proof in proofs.items()}
    assert "bit for bit" in found["chunks, pre-emption and prefixes change no answer"]
