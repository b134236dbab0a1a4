"""Quantized weights give what transformers gives for the floats that they stand for."""

import shutil
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftloop.config import load_config
from draftloop.errors import UserError
from draftloop.kernels.quantized import quantize
from draftloop.models.decoder import EMBEDDING
from draftloop.registry.checkpoint import learned_from, load_drafter, target_facts
from draftloop.serve.proxy.checks import check_settings
from tests import tiny
from tests.models.families import HYBRIDS, NATIVE
from tests.models.test_checkpoints import edit_config, take_tensors, write
from tests.models.test_contract import assert_agrees_with_transformers, assert_drafts_change_no_bit

FP8, INT8, WHOLE = torch.float8_e4m3fn, torch.int8, 10**6
UP = "model.layers.1.mlp.up_proj.weight"


class Scheme(NamedTuple):
    config: dict
    dtype: torch.dtype
    block: tuple[int, int]  # the outputs and inputs that share a scale
    packed_bits: int = 0
    scale: str = "_scale"


def compressed(format_name, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"} | weights}
    config = {"format": format_name, "config_groups": {"group_0": group}}
    return config | {"quant_method": "compressed-tensors"}


BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [24, 32]}  # which leaves partial blocks
SCHEMES = {
    "fp8 by block": Scheme(BY_BLOCK, FP8, (24, 32), scale="_scale_inv"),
    "fp8 by tensor": Scheme({"quant_method": "fp8"}, FP8, (WHOLE, WHOLE)),
    "fp8 by channel": Scheme(compressed("float-quantized", type="float"), FP8, (1, WHOLE)),
    "int8": Scheme(compressed("int-quantized"), INT8, (1, WHOLE)),
    "packed int8": Scheme(compressed("pack-quantized", group_size=-1), INT8, (1, WHOLE), 8),
    "int4": Scheme(compressed("pack-quantized", num_bits=4, group_size=16), INT8, (1, 16), 4),
}


def quantized_tensors(name, weight, scheme):
    """What a quantizer stores for a weight, and the floats that this stands for."""
    (outputs, inputs), (rows, columns) = weight.shape[-2:], scheme.block
    block, top = (min(rows, outputs), min(columns, inputs)), 7 if scheme.packed_bits == 4 else 127
    largest = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = largest / (448 if scheme.dtype == FP8 else top)
    each = scales[..., torch.arange(outputs) // rows, :][..., torch.arange(inputs) // columns]
    values = (weight / each if scheme.dtype == FP8 else (weight / each).round()).to(scheme.dtype)
    stored = {name + scheme.scale: scales.squeeze() if scales.numel() == 1 else scales}
    if bits := scheme.packed_bits:
        fields = (values.long() + 2 ** (bits - 1)).unflatten(-1, (-1, 32 // bits))
        stored[f"{name}_packed"] = (fields << torch.arange(0, 32, bits)).sum(-1).int()
    else:
        stored[name] = values
    return stored, values.float() * each


def is_matrix(name, tensor):
    floats = ".gate.", "router", "conv1d", "in_proj_a", "in_proj_b", "shared_expert_gate"
    return tensor.dim() > 1 and not any(part in name for part in floats)


def write_pair(tmp_path, family, scheme):
    """A quantized checkpoint, and one of the floats that it stands for."""
    settings = NATIVE[family] | {"num_hidden_layers": 2, "intermediate_size": 80}
    floats = tiny.write_target(tmp_path / "floats", **settings)
    tensors, stored = take_tensors(floats), {}
    edit_config(
        folder := shutil.copytree(floats, tmp_path / "q"), quantization_config=scheme.config
    )
    for name, x in tensors.items():
        own = {name: x}
        if ".layers." in name and is_matrix(name, x):
            own, tensors[name] = quantized_tensors(name, x.float(), scheme)
        stored |= own
    write(floats / "model.safetensors", tensors)
    write(folder / "model.safetensors", stored)
    return folder, floats


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("qwen2", scheme) for scheme in SCHEMES),
        ("qwen3_moe", "fp8 by block"),
        ("granitemoe", "fp8 by block"),
        ("mixtral", "int4"),
        ("qwen3_5_moe_text", "fp8 by block"),
        ("gemma3_text", "fp8 by channel"),
    ],
)
def test_a_quantized_checkpoint_agrees_with_its_floats_and_drafts_change_no_bit(
    tmp_path, family, scheme
):
    folder, floats = write_pair(tmp_path, family, SCHEMES[scheme])
    assert_agrees_with_transformers(tiny.load(folder, tuned=False), floats)
    assert_agrees_with_transformers(target := tiny.load(folder), floats)
    assert family in HYBRIDS or all(layer.stack for layer in target.decoder.layers)
    assert_drafts_change_no_bit(target)


def test_mxfp4_experts_are_the_floats_that_transformers_makes_of_them(tmp_path):
    floats = tiny.write_target(tmp_path / "floats", num_hidden_layers=2, **NATIVE["gpt_oss"])
    tensors, noise = take_tensors(floats), torch.Generator().manual_seed(0)
    folder, stored = shutil.copytree(floats, tmp_path / "q"), dict(tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        size = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*size, 16), generator=noise, dtype=torch.uint8)
        scales = torch.randint(120, 124, size, generator=noise, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales).data
    write(floats / "model.safetensors", tensors)
    write(folder / "model.safetensors", stored)
    assert_agrees_with_transformers(target := tiny.load(folder), floats)
    assert_drafts_change_no_bit(target)
    write(folder / "model.safetensors", stored | {f"{name}_scales": scales[:, 1:].clone()})
    with pytest.raises(UserError, match="not MXFP4"):
        tiny.load(folder).load()


@pytest.mark.parametrize("family", ["llama, biases", "mixtral"])
def test_int8_at_load_rounds_every_matrix_but_the_embedding_and_the_routers(tmp_path, family):
    folder = tiny.write_target(tmp_path / "x", num_hidden_layers=2, **NATIVE[family])
    tensors = take_tensors(floats := shutil.copytree(folder, tmp_path / "floats"))
    for name, x in tensors.items():
        if name != EMBEDDING and is_matrix(name, x):
            tensors[name] = quantize(x).widened()
    write(floats / "model.safetensors", tensors)
    assert_agrees_with_transformers(target := tiny.load(folder, quantization="int8"), floats)
    assert_drafts_change_no_bit(target)


def test_int8_errs_by_at_most_half_a_step_of_its_own_group():
    weight = torch.randn(1030, 200, generator=torch.Generator().manual_seed(0))
    weight[:, :64] *= 1000
    weight[3] = 0
    errors = (quantize(weight).widened() - weight).abs()
    for found, own in zip(errors.split(64, 1), weight.split(64, 1), strict=True):
        assert (found.amax(1) <= own.abs().amax(1) / 253).all()


def test_the_drafter_of_the_float_model_drafts_for_int8(target, target_folder, checkpoint):
    small = tiny.load(target_folder, quantization="int8")
    (drafter := load_drafter(checkpoint, small)).pack(small.kernels)
    prompts, sampling = [tiny.encode(small, "red cat")], tiny.greedy(40)
    [request] = tiny.run(small, prompts, sampling, drafter, budget=5)
    assert request.text == tiny.run(small, prompts, sampling)[0].text
    assert request.steps < 30
    assert learned_from(target_facts(target.source), small.source)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "mxfp4"}, r"\(mxfp4\)"),
        (compressed("nvfp4-pack-quantized"), "format nvfp4-pack-quantized"),
        (compressed("pack-quantized", num_bits=3), "int3 weights"),
        (compressed("pack-quantized", symmetric=False), "zero points"),
        (compressed("pack-quantized", actorder="group"), "actorder"),
        (compressed("pack-quantized", group_size=8), "every 8 inputs"),
        (compressed("int-quantized") | {"transform_config": {"u": {}}}, "transforms"),
        (compressed("int-quantized") | {"sparsity_config": {"format": "sparse-x"}}, "sparse-x"),
        ({"quant_method": "compressed-tensors"}, "settings that cannot be read"),
    ],
)
def test_another_scheme_is_refused_by_name(target_folder, tmp_path, config, cause):
    edit_config(shutil.copytree(target_folder, tmp_path / "x"), quantization_config=config)
    with pytest.raises(UserError, match=f"{cause}.*--backend vllm"):
        tiny.load(tmp_path / "x").load()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({UP: None}, f"lack the tensor {UP}"),
        ({f"{UP}_scale_inv": None}, f"{UP} has no scales"),
        ({f"{UP}_scale_inv": torch.ones(4, 5)}, r"scales of \(4, 5\) do not fit"),
        ({UP: torch.ones(80, 16).to(FP8)}, "its config says"),
        ({UP: torch.ones(80, 32).to(torch.float8_e5m2)}, "float8_e5m2"),
        ({UP: torch.ones(80, 32)}, "not all quantized in the same way"),
        ({f"{UP}_packed": torch.ones(80, 3).int()}, "does not hold 32 inputs"),
    ],
)
def test_quantized_tensors_that_would_be_misread_are_refused(tmp_path, changes, cause):
    folder, _ = write_pair(tmp_path, "llama", SCHEMES["fp8 by block"])
    tensors = {key: x for key, x in (take_tensors(folder) | changes).items() if x is not None}
    write(folder / "model.safetensors", tensors)
    with pytest.raises(UserError, match=f"{cause}.*--backend vllm"):
        tiny.load(folder).load()


def test_the_flag_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(UserError, match=r"only int8, not 'awq'.*--backend vllm"):
        load_config([], {"engine.quantization": "awq"})
    with pytest.raises(UserError, match="is for the native engine"):
        check_settings(load_config([], {"engine.quantization": "int8", "backend.kind": "vllm"}))
    with pytest.raises(UserError, match="quantized already"):
        tiny.load(write_pair(tmp_path, "llama", SCHEMES["int8"])[0], quantization="int8")
    with pytest.raises(UserError, match="runs through transformers"):
        tiny.load(tiny.write_target(tmp_path / "x", hidden_act="gelu"), quantization="int8")
