"""Checkpoints of mixtures of experts. The contract suite covers their arithmetic."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftloop.config import TrainingConfig
from draftloop.engine import capacity
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError
from draftloop.train.trainer import first_taps
from tests import tiny
from tests.models.families import NATIVE
from tests.models.test_checkpoints import edit_config, take_tensors, write


def written(folder, name):
    return tiny.write_target(folder, num_hidden_layers=2, **NATIVE[name])


def logprobs(folder):
    return tiny.run(tiny.load(folder), [[1, 2, 3]], tiny.greedy(4, logprobs=2))[0].logprobs


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_are_read_as_published_and_as_transformers_holds_them(tmp_path, name):
    expected = logprobs(written(tmp_path, name))
    held = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    assert take_tensors(tmp_path).keys() != held.keys()
    write(tmp_path / "model.safetensors", held)
    assert logprobs(tmp_path) == expected


def test_a_missing_expert_and_an_impossible_choice_are_refused(tmp_path):
    tensors = take_tensors(written(tmp_path, "qwen3_moe"))
    del tensors[name := "model.layers.1.mlp.experts.4.up_proj.weight"]
    write(tmp_path / "model.safetensors", tensors)
    with pytest.raises(UserError, match=f"lack the tensor {name}"):
        tiny.load(tmp_path)
    edit_config(tmp_path, num_experts_per_tok=6)
    with pytest.raises(UserError, match="6 of 5 experts"):
        tiny.load(tmp_path)


@pytest.mark.parametrize("kind", ["lm", "kangaroo"])
def test_no_drafter_borrows_a_layer_with_experts(tmp_path, kind):
    with pytest.raises(UserError, match="needs a Llama, Mistral or dense Qwen"):
        first_taps(TrainingConfig(kind=kind), tiny.load(written(tmp_path, "mixtral")))


def test_experts_that_the_host_groups_make_the_decoder_neither_exact_nor_graphable(tmp_path):
    for name, plain in ("llama", True), ("mixtral", False):
        target = tiny.load(written(tmp_path / name, name), tuned=False)
        target.kernels.exact = target.kernels.graphable = True  # as on CUDA
        assert target.decoder.exact == target.decoder.graphable == plain


def test_a_pass_is_counted_as_reading_only_the_chosen_experts(tmp_path):
    dense = tiny.write_target(tmp_path / "dense", num_hidden_layers=2, intermediate_size=2 * 64)
    routers = 2 * 5 * 32 * 2  # layers, experts, hidden size, bytes
    sparse = tiny.load(written(tmp_path / "sparse", "mixtral"))
    assert sparse.pass_bytes == tiny.load(dense).pass_bytes + routers


def test_the_experts_buffers_are_left_out_of_the_kv_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda device: 2**25)
    config, limits, pages = EngineConfig(memory_share=1), capacity.BatchLimits(256, 256), []
    for chosen in 1, 5:
        edit_config(
            folder := written(tmp_path / str(chosen), "mixtral"), num_experts_per_tok=chosen
        )
        pages.append(capacity.capacity(target := tiny.load(folder), config, limits).pool.pages)
    picks = 4 * (sum(limits) + capacity.MOST_NODES)  # more, in the largest pass
    buffers = picks * 4 * (2 * 32 + 3 * 64)  # each one's input and output, and three inner parts
    page = capacity.page_bytes(target) * 3  # with its taps and a drafter's KV
    assert buffers <= (pages[0] - pages[1]) * page <= 2 * buffers
