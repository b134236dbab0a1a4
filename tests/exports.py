"""Exports for a server to start with or be sent."""

import json
import shutil
from dataclasses import replace

from safetensors.torch import load_file, save_file

from draftloop.registry.portable import export_drafter, import_drafter

_ZEROED = {"norm.weight", "copy_head.bias"}


def write_export(drafter, folder, blank=False, format_name="vllm"):
    """With `blank`, the final norm is zero, so that every draft is the vocabulary's first token."""
    export_drafter(drafter, folder, format_name)
    if blank:
        tensors = load_file(folder / "model.safetensors")
        tensors |= {name: tensors[name] * 0 for name in tensors.keys() & _ZEROED}
        save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def altered(export, folder, change=lambda tensors: {}, **settings):
    """A copy, with the tensors that `change` returns. One that is None is left out."""
    shutil.copytree(export, folder)
    tensors = load_file(export / "model.safetensors")
    tensors |= change(tensors)
    kept = {name: x.clone().contiguous() for name, x in tensors.items() if x is not None}
    save_file(kept, folder / "model.safetensors")
    config = json.loads((export / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def chain_drafter(export, target):
    """An export on our engine. Like vLLM, it drafts on however unsure it is."""
    drafter, _ = import_drafter(str(export), target)
    drafter.tree_policy = replace(drafter.tree_policy, min_gain=0.0)
    drafter.pack(target.kernels)
    return drafter
