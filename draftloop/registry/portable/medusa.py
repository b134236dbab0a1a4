"""Medusa, as vLLM reads it."""

import re
from collections.abc import Collection

import torch

from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.trained.medusa import Medusa
from draftloop.registry.portable.layout import IMPORTED_PACE, Format, Found, Written, renamed

_RELEASES = "vLLM 0.32 is the last release that loads Medusa: 0.33 to 0.36 have no loader for it."
_NO_RESCORING = "vLLM does no n-gram rescoring, so this is the heads without the option ngram."


def recognises(names: Collection[str]) -> bool:
    return any(re.match(r"blocks\.0\.layers\.|lm_heads\.", _usual(name)) for name in names)


def write(drafter: Medusa, format_name: Format) -> Written:
    options, shape = drafter.config, drafter.target.shape
    if options.adapter or options.attention_layers:
        raise ValueError("vLLM's Medusa has no place for the option adapter or attention_layers")
    tensors = renamed(drafter.tensors(), _names(options.heads, options.layers))
    del tensors["d2t"], tensors["t2d"]
    config = {
        "model_type": "medusa",
        "architectures": ["MedusaModel"],
        "hidden_size": shape.hidden,
        "vocab_size": shape.vocab,
        "truncated_vocab_size": shape.vocab,
        "num_heads": options.heads,
        "num_hidden_layers": options.layers,
        "medusa_fc_bias": True,
    }
    if len(drafter.vocabulary) < shape.vocab:
        # vLLM's heads must have every row. The mean row never outscores the best of the others.
        tokens = tensors["token_map"] = torch.from_numpy(drafter.vocabulary)
        for name in (f"lm_heads.{head}.weight" for head in range(options.heads)):
            rows = tensors[name].cpu()
            mean = rows.mean(0).bfloat16().to(rows)
            tensors[name] = mean.repeat(shape.vocab, 1).index_copy_(0, tokens, rows)
    notes = [_RELEASES, _NO_RESCORING] if options.ngram else [_RELEASES]
    return Written(config, tensors, "medusa", options.heads, notes)


def read(found: Found) -> TrainedDrafter:
    stated, shape = found.stated, found.target.shape
    found.check_sizes("hidden_size")
    heads = stated.need("medusa_num_heads", "num_heads")
    layers = stated.need("medusa_num_layers", "num_hidden_layers")
    tensors = renamed(found.tensors, {name: _usual(name) for name in found.tensors})
    if stated.get("original_lm_head"):
        shared = tensors.pop(
            "lm_head.weight", tensors.get("lm_heads.0.weight", found.target.head_weight)
        )
        tensors |= {f"lm_heads.{head}.weight": shared for head in range(heads)}
    # The original release always has biases, and no setting for them.
    if not stated.get("medusa_fc_bias", default=any(".linear." in x for x in found.tensors)):
        biases = (f"blocks.{h}.layers.{n}.bias" for h in range(heads) for n in range(layers))
        if any(name.endswith(".bias") for name in tensors):
            raise ValueError("it has biases, and its config.json does not set medusa_fc_bias")
        tensors |= {name: torch.zeros(shape.hidden) for name in biases}
    tokens = tensors.pop("token_map", torch.arange(shape.vocab))
    if (size := stated.get("truncated_vocab_size")) not in (None, shape.vocab, len(tokens)):
        raise ValueError(f"its truncated_vocab_size is {size}, and no token_map has that size")
    found.tensors = renamed(tensors, {new: old for old, new in _names(heads, layers).items()})
    names = [f"blocks.{head}.lm_head.weight" for head in range(heads)]
    found.set_vocabulary(tokens, names)
    for name in found.tensors.keys() & names:
        if len(found.tensors[name]) == shape.vocab > len(tokens):  # vLLM takes the mapped rows
            found.tensors[name] = found.tensors[name][found.tensors["t2d"]]
    found.fold("logit_scale", ".lm_head.weight")
    options = Medusa.Config(vocab_size=len(tokens), heads=heads, layers=layers, pace=IMPORTED_PACE)
    return found.fill(Medusa(found.target, options))


def _usual(name: str) -> str:
    """vLLM's name for a tensor, which may have the original release's."""
    name = re.sub(r"^medusa_heads?\.", "", name)
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    return re.sub(r"^(\d+)\.\d+\.", r"lm_heads.\1.", name)


def _names(heads: int, layers: int) -> dict[str, str]:
    """vLLM's prefixes of tensor names, by ours."""
    blocks = (f"blocks.{head}.layers.{layer}." for head in range(heads) for layer in range(layers))
    names = {f"{block}linear.": block for block in blocks}
    return names | {f"blocks.{head}.lm_head.": f"lm_heads.{head}." for head in range(heads)}
