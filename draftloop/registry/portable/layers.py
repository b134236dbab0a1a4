"""The decoder layers of an EAGLE-3 or DFlash checkpoint, from its settings and tensors."""

from dataclasses import replace
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, Qwen3Config

from draftloop.models.architectures import FULL, SLIDING, read_shape
from draftloop.models.layers.shape import Shape
from draftloop.registry.portable.layout import Found

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_ATTENTION = "num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"
_WINDOW = "layer_types", "sliding_window", "use_sliding_window", "max_window_layers"
_ROPE = "rope_parameters", "rope_scaling", "rope_theta", "original_max_position_embeddings"


def read_layers(
    found: Found, first: str, head_norms: bool, all_sliding: bool = False, window: int | None = None
) -> tuple[Shape, dict[str, Any] | None]:
    """The layers' shape, and their `rope_parameters` if those scale. `first` names layer 0.

    The loaders build the same layers whatever the `model_type`, which gives only the defaults.
    """
    stated, tensors = found.stated, found.tensors
    theirs = _with_defaults(found)
    keys = *_SIZES, *_ATTENTION, "rms_norm_eps"
    fields: dict[str, Any] = {key: getattr(theirs, key, None) for key in keys}
    if stated.get("head_dim") is None and (name := f"{first}self_attn.q_proj.weight") in tensors:
        fields["head_dim"] = len(tensors[name]) // theirs.num_attention_heads
    fields["num_key_value_heads"] = stated.get("num_key_value_heads") or theirs.num_attention_heads
    rope = _rope(found, theirs)
    fields = {key: value for key, value in fields.items() if value is not None}
    shape = read_shape(Qwen3Config(**fields, rope_parameters=rope))

    biased = bool(
        stated.get("qkv_bias", "attention_bias", default=f"{first}self_attn.q_proj.bias" in tensors)
    )
    if biased and not stated.get("attention_bias"):  # Qwen2's kind, with none on the output
        for name in [name for name in tensors if name.endswith("o_proj.weight")]:
            tensors.setdefault(name.replace(".weight", ".bias"), torch.zeros(shape.hidden))
    shape = replace(
        shape,
        windows=_windows(found, theirs, all_sliding, window),
        qkv_bias=biased,
        out_bias=biased,
        mlp_bias=bool(stated.get("mlp_bias")),
        head_norms=head_norms,
    )
    return shape, rope if shape.rope_frequencies else None


def _with_defaults(found: Found) -> Any:
    """The layers' settings, as transformers completes them."""
    stated, layers = found.stated, found.config.get("transformer_layer_config")
    for key in (*_SIZES, "num_attention_heads"):
        stated.need(key)
    keys = (*_SIZES, *_ATTENTION, *_WINDOW, *_ROPE, "rms_norm_eps")
    fields = {key: value for key in keys if (value := stated.get(key)) is not None}
    if len(types := fields.pop("layer_types", ())) not in (0, fields["num_hidden_layers"]):
        raise ValueError(f"its layer_types has {len(types)} entries, and not one for each layer")
    if layers and SLIDING in fields.get("rope_parameters", ()):  # speculators rotates all by these
        fields["rope_parameters"] = fields["rope_parameters"][SLIDING]
    kind = (layers or found.config).get("model_type", "qwen3" if layers else "llama")
    rotary = kind in CONFIG_MAPPING and "rope_theta" in (
        getattr(CONFIG_MAPPING[kind](), "rope_parameters", None) or ()
    )
    return AutoConfig.for_model(kind if rotary else "llama", **fields)


def _rope(found: Found, theirs: Any) -> dict[str, Any]:
    rope = dict(theirs.rope_parameters)
    odd = rope.keys() & {FULL, SLIDING, "rope_dim"}
    if rope.get("partial_rotary_factor") not in (None, 1):
        odd.add("partial_rotary_factor")
    if odd:
        raise ValueError(f"its rope_parameters has {min(odd)}, which draftloop does not run")
    length = rope.get("original_max_position_embeddings") or theirs.max_position_embeddings
    if rope["rope_type"] in ("dynamic", "longrope") and length < found.target.shape.context:
        raise ValueError(
            f"its rope_type is {rope['rope_type']}, whose rotations change after {length} tokens"
        )
    return rope


def _windows(found: Found, theirs: Any, all_sliding: bool, window: int | None) -> tuple[int, ...]:
    stated, layers = found.stated, theirs.num_hidden_layers
    derived = getattr(theirs, "layer_types", None) if stated.get("use_sliding_window") else None
    types = stated.get("layer_types") or derived or [FULL] * layers
    if odd := set(types) - {FULL, SLIDING}:
        raise ValueError(f"its layer_types has {min(odd)}, which draftloop does not run")
    if all_sliding and SLIDING not in types:
        types = [SLIDING] * layers
    if stated.get("use_sliding_window", default=True):
        window = window or stated.get("sliding_window")
    if SLIDING not in types:
        if window:
            found.notes.append("Its sliding_window is not used: layer_types gives it to no layer.")
        return (0,) * layers
    if not window or window < 0:
        raise ValueError(
            "it has sliding layers, but no sliding_window, or use_sliding_window is off"
        )
    return tuple(window if each == SLIDING else 0 for each in types)
