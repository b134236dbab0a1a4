"""A transformers model with only the weights outside its layers: all that training reads."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from draftloop.models.fallback import decoders
from draftloop.models.source import Source

_FINAL_NORMS = (
    *("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm"),
    "embedding_norm",  # LFM2's
)


def without_layers(source: Source, device: torch.device) -> Any:
    """The model with its embedding and head. The rest stays on the meta device."""
    config = copy.deepcopy(source.config)
    tied = any(getattr(x, "tie_word_embeddings", False) for x in (config, config.get_text_config()))
    if type(config.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING:
        config = config.get_text_config()
    config.output_router_logits = False
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False).eval()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    tables = [f"{names[module]}.weight" for module in (embedding, head)]
    if tied:  # stored under either name, or under both if the head was trained apart
        stored = [name for name in tables if source.weights.outer_key(name)] or tables
        tables = [stored[0], stored[-1]]
    read = {name: source.weights.outer(name).to(device) for name in set(tables)}
    for module, name in zip((embedding, head), tables, strict=True):
        if read[name].shape != module.weight.shape:
            raise ValueError(f"weights and config disagree about the shape of {name}")
        module.weight = nn.Parameter(read[name], requires_grad=False)
    if head.bias is not None:
        bias = source.weights.outer(f"{names[head]}.bias").to(device)
        head.bias = nn.Parameter(bias, requires_grad=False)
    return model


def final_norm(source: Source, model: Any) -> nn.Module:
    """The model's own kind of final norm, such as Gemma's or a LayerNorm: on a CPU, in float32."""
    names = {module: name for name, module in model.named_modules()}
    for owner in decoders(model):
        for found in filter(None, (getattr(owner, name, None) for name in _FINAL_NORMS)):
            norm = copy.deepcopy(found)
            stored = {x: source.weights.outer(f"{names[found]}.{x}") for x in norm.state_dict()}
            norm.load_state_dict(stored, assign=True)
            return norm.float().requires_grad_(False)
    raise ValueError(f"its final norm has none of the usual names ({', '.join(_FINAL_NORMS)})")
