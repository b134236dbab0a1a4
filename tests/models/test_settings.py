"""The settings that change how a target is loaded."""

import shutil

import pytest
import torch

from draftloop.config import load_config
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.errors import RequestError, UserError
from draftloop.serve.proxy.checks import check_settings
from draftloop.serve.proxy.own_vllm import stated_arguments
from tests import tiny
from tests.models.test_checkpoints import edit_config, take_tensors, write


def logprobs(target):
    return tiny.run(target, [[1, 2, 3]], tiny.greedy(4, logprobs=2))[0].logprobs


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", torch.bfloat16), ("half", torch.float16)])
def test_dtype_gives_what_a_checkpoint_with_such_matrices_would(tmp_path, name, dtype):
    wide = tiny.write_target(tmp_path / "wide", dtype=torch.float32, num_hidden_layers=2)
    tensors = take_tensors(narrow := shutil.copytree(wide, tmp_path / "narrow"))
    rounded = {key: x.to(dtype) if x.dim() > 1 else x for key, x in tensors.items()}
    write(narrow / "model.safetensors", rounded)
    cast = tiny.load(wide, dtype=name)
    assert logprobs(cast) == logprobs(tiny.load(narrow)) != logprobs(tiny.load(wide))
    assert cast.alteration


def test_float32_on_a_cpu_keeps_the_tuned_path(target_folder):
    target = tiny.load(target_folder, dtype="float32")
    assert (target.kernels.name, target.alteration) == ("cpu", None)


def test_max_model_len_shortens_the_context_and_cannot_lengthen_it(target, target_folder):
    short = tiny.load(target_folder, max_model_len=40)
    engine = Engine(short, EngineConfig())
    assert engine.context == len(short.decoder.rotations[0]) == 40
    request = tiny.finish(engine, [*range(30)], tiny.greedy(10))
    assert request.text == tiny.run(target, [[*range(30)]], tiny.greedy(10))[0].text
    with pytest.raises(RequestError, match="40"):
        engine.request([*range(41)], tiny.greedy(1), None)
    with pytest.raises(UserError, match=f"context of only {tiny.CONTEXT} tokens"):
        tiny.load(target_folder, max_model_len=tiny.CONTEXT + 1)


def test_a_replicas_vllm_gets_the_flags_unless_its_own_arguments_have_them():
    flags = {"engine.dtype": "half", "engine.max_model_len": 99, "backend.kind": "vllm"}
    flags |= {"serve.served_model_name": ["a", "b"], "backend.args": ["--max_model_len=7"]}
    expected = ["--max_model_len=7", "--dtype", "half", "--served-model-name", "a", "b"]
    assert stated_arguments(load_config([], flags)) == expected
    assert stated_arguments(load_config()) == []


def test_only_an_upstream_itself_can_rename_its_model():
    flags = {"serve.served_model_name": ["a"], "backend.upstreams": ["http://127.0.0.1:1"]}
    with pytest.raises(UserError, match="your servers name the model"):
        check_settings(load_config([], flags))


@pytest.mark.parametrize(
    ("config", "files", "cause"),
    [
        ({"model_type": "bloom", "architectures": None}, [], "'bloom'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, [], "gptq"),
        ({}, ["adapter_config.json", "adapter_model.safetensors"], "PEFT adapter"),
    ],
)
def test_a_refusal_points_to_the_vllm_back_end(target_folder, tmp_path, config, files, cause):
    edit_config(folder := shutil.copytree(target_folder, tmp_path / "model"), **config)
    for name in files:
        (folder / name).write_text("{}")
    with pytest.raises(UserError, match=f"{cause}.*--backend vllm"):
        tiny.load(folder).load()
