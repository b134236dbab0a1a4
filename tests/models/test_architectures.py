"""The transformers fallback, hidden states and training, on tiny random checkpoints."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftloop.config import TrainingConfig
from draftloop.data.recorder import answer
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import UserError
from draftloop.kernels.rows import Segment
from draftloop.models.architectures import ARCHITECTURES
from draftloop.models.cache.pages import new_cache
from draftloop.models.fallback import FallbackRunner
from draftloop.registry.checkpoint import load_drafter, save_drafter
from draftloop.train.trainer import Trainer
from tests import tiny
from tests.models.families import NATIVE, UNGROUPED
from tests.models.test_contract import assert_agrees_with_transformers
from tests.quantized import quantized_copy

FALLBACK_KINDS = {
    "gpt2": {"kind": "gpt2", "intermediate_size": ..., **UNGROUPED},
    "gpt_neox": {"kind": "gpt_neox", **UNGROUPED},
    "gemma2": {"kind": "gemma2", "sliding_window": 6, "final_logit_softcapping": 5.0},
    "phi3": {"kind": "phi3", "sliding_window": 6, "pad_token_id": 0, "head_dim": ...},
    "mixtral with gelu": {"kind": "mixtral", "num_local_experts": 3, "hidden_act": "gelu"},
    "llama with gelu": {"hidden_act": "gelu"},
}
MODELS = NATIVE | FALLBACK_KINDS


def write(folder, name):
    return tiny.write_target(folder, num_hidden_layers=2, **MODELS[name])


@pytest.mark.parametrize("name", FALLBACK_KINDS)
def test_the_fallback_says_what_transformers_says_with_trees_in_a_chunked_batch(tmp_path, name):
    target = tiny.load(write(tmp_path, name))
    assert not target.source.native
    assert_agrees_with_transformers(target, tmp_path)


@pytest.mark.parametrize("tuned", [True, False])
@torch.no_grad()
def test_the_walk_through_adds_an_architecture_that_agrees_with_transformers(
    tmp_path, monkeypatch, tuned
):
    page, names = (Path(__file__).parents[2] / "docs/adding-a-model.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    monkeypatch.setitem(ARCHITECTURES, "smollm3", names["SmolLM3"])
    tiny.write_target(tmp_path, kind="smollm3", pad_token_id=0, bos_token_id=0)
    target, tokens = tiny.load(tmp_path, tuned=tuned), list(range(10, 40))
    assert target.source.native
    assert len({id(table) for table in target.decoder.rotations}) == 2
    runner = target.runner(new_cache(target.shape, target.shape.layers, 3, target.kernels))
    found = runner.forward(tokens, [Segment([1, 0], range(30))], list(range(30))).logits
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(
        found, theirs(torch.tensor([tokens])).logits[0], atol=3e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["llama", "granitemoe", "qwen3_5", "gpt2"])
@torch.no_grad()
def test_boundaries_are_the_hidden_states_of_transformers(tmp_path, name):
    target, tokens = tiny.load(write(tmp_path, name)), list(range(10, 40))
    runner = target.runner(new_cache(target.shape, 2, 3, target.kernels))
    *early, last = runner.forward(tokens, [Segment([1, 0], range(30))], [0]).boundaries
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = theirs(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    found = torch.stack([*early, target.head_input(last)])
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen3", "granitemoe", "qwen3_5_moe", "gpt2"])
def test_a_drafter_can_be_trained_for_it(tmp_path, name):
    target = tiny.load(write(tmp_path / "model", name))
    prompts = [tiny.encode(target, text) for text in tiny.sentences(24)]
    samples = dict(answer(Engine(target, EngineConfig()), prompts, tiny.greedy(24), (0, 1)))
    config = TrainingConfig(epochs=6, learning_rate=2e-2, options={"taps": [0, 1]})
    trainer = Trainer(target, list(samples.values()), config)
    list(trainer.run())
    save_drafter(trainer.drafter, tmp_path / "drafter")
    drafter = load_drafter(tmp_path / "drafter", target)
    drafter.pack(target.kernels)
    [request] = tiny.run(target, prompts[:1], tiny.greedy(24), drafter, budget=5)
    assert request.text == samples[0].text
    assert request.steps < 18


def test_a_model_that_ignores_the_trees_mask_is_refused_at_load(tmp_path, monkeypatch):
    monkeypatch.setattr(FallbackRunner, "_masks", lambda *_: None)
    with pytest.raises(UserError, match="cannot run this 'gpt2' model: its results change"):
        tiny.load(write(tmp_path, "gpt2")).load()


def test_a_linear_scaling_makes_it_another_target_with_a_longer_context(tmp_path):
    names = "llama", "llama, linear"
    plain, scaled = (tiny.load(write(tmp_path / name, name)).source for name in names)
    assert plain.fingerprint != scaled.fingerprint
    assert scaled.shape.context == 4 * plain.shape.context


@pytest.mark.parametrize(
    ("name", "quantized", "released"),
    [
        ("llama", True, "0a5a8473a73dc3e66e1b5e046f5ddeef"),
        ("qwen3_moe", False, "fab994310efa5369d715e8b4ed6e4154"),
        ("qwen3_moe", True, "818d0abdb9970d3391a735af89c82c77"),
        ("gemma3_text", False, "029824e7f234f7ca81154a82d2ae645f"),
    ],
)
def test_a_model_keeps_the_fingerprint_that_it_had_before_our_decoder_ran_it(
    tmp_path, name, quantized, released
):
    settings = NATIVE[name] | {"num_hidden_layers": 2, "tie_word_embeddings": True}
    folder = tiny.write_target(tmp_path / "floats", **settings)
    source = tiny.load(quantized_copy(folder, tmp_path / "fp8") if quantized else folder).source
    assert (source.native, source.refusal, source.fingerprint) == (True, None, released)
