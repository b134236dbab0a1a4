"""Quantized copies of a tiny target, stored as the usual quantizers store them."""

import json
import shutil

import torch

from tests.models.test_checkpoints import edit_config, take_tensors, write

SCHEMES = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32},
}
OUTER, LAYERS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def quantized_copy(original, folder, scheme="fp8", also=()):
    """The layers' matrices, and those in `also`, are quantized. One shard has only layers."""
    shutil.copytree(original, folder)
    edit_config(folder, quantization_config=SCHEMES[scheme])
    tensors = {}
    for name, x in take_tensors(folder).items():
        if not (name in also or (".layers." in name and x.dim() > 1)):
            tensors[name] = x
        elif scheme == "fp8":
            tensors |= {name: x.to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}
        else:
            tensors[name.replace(".weight", ".qweight")] = x[:, ::8].to(torch.int32)
    places = {name: LAYERS if ".layers." in name else OUTER for name in tensors}
    for shard in OUTER, LAYERS:
        write(folder / shard, {name: x for name, x in tensors.items() if places[name] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
