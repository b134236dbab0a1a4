import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftloop.errors import UserError
from draftloop.models.memory import free_host_bytes
from draftloop.models.source import Source
from tests import tiny


def test_the_fingerprint_follows_the_weights_not_the_folder(target, other_target, tmp_path):
    moved = shutil.copytree(target.source.folder, tmp_path / "moved")
    assert Source(str(moved)).fingerprint == target.source.fingerprint
    assert other_target.source.fingerprint != target.source.fingerprint


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "t5"}, "'t5'.*not a causal"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "'bert'.*BertForMaskedLM"),
        ({"model_type": "mamba", "architectures": None}, "'mamba'"),
        ({"model_type": "bloom", "architectures": None}, "'bloom'.*positions"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"attention_bias": True}, "lack.*bias"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized.*gptq"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"intermediate_size": 48}, "disagree"),
        ({"num_hidden_layers": 8}, "lack"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(target_folder, tmp_path, changes, cause):
    path = shutil.copytree(target_folder, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=cause):
        tiny.load(path.parent).load()


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", ["{", "[1]"])
def test_a_damaged_settings_file_is_refused(target_folder, tmp_path, name, content):
    folder = shutil.copytree(target_folder, tmp_path / "model")
    (folder / name).write_text(content)
    with pytest.raises(UserError, match="cannot load this model"):
        Source(str(folder))


def test_truncated_weights_are_refused(target_folder, tmp_path):
    path = shutil.copytree(target_folder, tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="damaged weights"):
        Source(str(path.parent))


def test_quantized_weights_are_refused_though_the_config_hides_it(target_folder, tmp_path):
    path = shutil.copytree(target_folder, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, path)
    with pytest.raises(UserError, match=r"quantized: lm_head\.weight is I8"):
        Source(str(path.parent))


def test_quantized_layers_are_not_run_though_the_config_hides_it(target_folder, tmp_path):
    path = shutil.copytree(target_folder, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = "model.layers.3.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, path)
    target = tiny.load(path.parent)
    with pytest.raises(UserError, match=f"quantized .{name} is I8"):
        target.load()


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, 8192),
        ({"memory.max": "max\n"}, 8192),
        ({"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3900\n"}, 4000),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 6000"}, 0),
    ],
)
def test_free_memory_respects_a_containers_limit(tmp_path, files, free):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == free
