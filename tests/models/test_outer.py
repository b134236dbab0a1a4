"""A target whose layers cannot be loaded still gives training all that it reads."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftloop.config import TrainingConfig
from draftloop.drafters.base import Sample
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.models import target as target_module
from draftloop.models.decoder import EMBEDDING, HEAD
from draftloop.models.fallback import decoders
from draftloop.registry.portable import export_drafter
from draftloop.train.trainer import Trainer, first_taps
from tests import tiny
from tests.models.test_checkpoints import edit_config, take_tensors, write
from tests.quantized import LAYERS, SCHEMES, quantized_copy

MOE = {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": {},
    "qwen3_moe": MOE | {"num_attention_heads": 6},  # which do not divide the hidden size
    "llama4_text": {"kind": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 16},
    "gemma2": {"kind": "gemma2", "final_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "granite": {"kind": "granite", "logits_scaling": 4.0},
    "phi": {"kind": "phi"},  # a LayerNorm, and a head with a bias
    "gpt_neox": {"kind": "gpt_neox", "num_key_value_heads": ..., "head_dim": ...},
}


def without_its_layers(tmp_path, name, scheme="fp8"):
    original = tiny.write_target(tmp_path / "original", num_hidden_layers=4, **MODELS[name])
    copy = quantized_copy(original, tmp_path / "copy", scheme)
    (copy / LAYERS).unlink()
    return original, tiny.load(copy, tuned=False)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_final_norm_and_head_give_the_models_own_logits(tmp_path, name):
    original, target = without_its_layers(tmp_path, name)
    theirs, last = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32), []
    decoders(theirs)[0].layers[-1].register_forward_hook(lambda *call: last.append(call[2][0]))
    logits = theirs(torch.tensor([[5, 9, 200, 31]])).logits[0]
    torch.testing.assert_close(target.logits(target.normed(last[0])), logits, atol=0.05, rtol=0)
    assert torch.equal(target.embedding.float(), theirs.get_input_embeddings().weight)


@pytest.mark.parametrize(("name", "scheme"), [("llama", "awq"), ("qwen3_moe", "fp8")])
def test_eagle3_and_dflash_train_and_export_and_the_engine_points_to_upstream(
    tmp_path, name, scheme
):
    _, target = without_its_layers(tmp_path, name, scheme)
    samples = [Sample([*range(20)], 8, torch.randn(19, 2, 32), torch.randn(12, 32))]
    for kind in "eagle3", "dflash":
        trainer = Trainer(target, samples, TrainingConfig(kind=kind, steps=8))
        losses = [metrics["loss"] for metrics in trainer.run()]
        assert losses[-1] < losses[0]
        export_drafter(trainer.drafter, tmp_path / kind, "vllm")
        assert "quantization_config" not in json.loads(
            (tmp_path / kind / "config.json").read_text()
        )
    with pytest.raises(
        UserError, match=r"cannot run .* (quantized \(awq\)|is missing).*--upstream"
    ):
        Engine(target, EngineConfig())
    with pytest.raises(UserError, match="kangaroo runs the target's first layers"):
        first_taps(TrainingConfig(kind="kangaroo"), target)


def test_the_language_model_of_a_multimodal_one_is_found(target, tmp_path):
    folder = tiny.write_target(tmp_path, kind="mistral")
    text = json.loads((folder / "config.json").read_text())
    outer = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    tensors = take_tensors(folder)
    write(folder / "model.safetensors", {f"language_model.{k}": x for k, x in tensors.items()})
    wrapped = tiny.load(folder)
    assert "only a part" in wrapped.obstacle()
    assert torch.equal(wrapped.embedding, tensors[EMBEDDING])
    assert torch.equal(wrapped.head_weight, tensors[HEAD])


def test_a_model_too_large_for_the_memory_is_trained_for_and_not_run(tmp_path, monkeypatch):
    target = tiny.load(tiny.write_target(tmp_path, num_hidden_layers=2, **MOE))
    monkeypatch.setattr(target_module, "free_bytes", lambda device: 1000)
    assert target.logits(target.normed(torch.ones(1, 32))).shape == (1, 259)
    with pytest.raises(UserError, match=r"its weights take .* are free on the cpu.*--upstream"):
        target.load()


def test_a_float_model_opens_from_the_shards_that_hold_its_outer_weights(target, tmp_path):
    edit_config(
        folder := quantized_copy(target.source.folder, tmp_path / "x"), quantization_config=None
    )
    (folder / LAYERS).unlink()
    partial = tiny.load(folder)
    assert torch.equal(partial.head_weight, target.head_weight)
    with pytest.raises(UserError, match=f"its file {LAYERS} is missing"):
        partial.load()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("name", "tensor"), [("llama", EMBEDDING), ("granite", HEAD)])
def test_a_quantized_embedding_or_head_is_refused_by_name(tmp_path, name, tensor, scheme):
    original = tiny.write_target(tmp_path / "original", num_hidden_layers=1, **MODELS[name])
    edit_config(original, tie_word_embeddings=True)  # the other table must not stand in for it
    copy = quantized_copy(original, tmp_path / "copy", scheme, also=[tensor])
    with pytest.raises(UserError, match=rf"quantized: {tensor[:-6]}q?weight is .*unquantized"):
        tiny.load(copy).logits(torch.ones(1, 32))


def test_a_quantized_copy_has_its_own_fingerprint_with_or_without_its_layers(target, tmp_path):
    copies = [quantized_copy(target.source.folder, tmp_path / x, x) for x in SCHEMES]
    whole = [tiny.load(copy).source.fingerprint for copy in copies]
    assert len({*whole, target.source.fingerprint}) == 3
    (copies[0] / LAYERS).unlink()
    assert tiny.load(copies[0]).source.fingerprint == whole[0]
