"""Read a model's config: its shape, which decoder runs it, or why none can."""

import inspect
from dataclasses import replace
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from draftloop.models.blocks import Shape

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")
_OTHER_STATE = ("kv_lora_rank", "state_size", "mamba_d_state", "lru_width", "rescale_every")
FULL, SLIDING = "full_attention", "sliding_attention"


def is_native(config: Any) -> bool:
    """Whether our own decoder runs it. Transformers runs the rest."""
    return (
        config.model_type in _FAMILY
        and not getattr(config, "is_heterogeneous", False)  # it has a per_layer_config
        and config.hidden_act == "silu"
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def read_shape(config: Any) -> Shape:
    """Raises a ValueError with the reason, for a model that would be run wrongly."""
    for key in ("quantization_config", "quantization"):
        if scheme := getattr(config, key, None):
            method = scheme.get("quant_method", key) if isinstance(scheme, dict) else scheme
            raise ValueError(f"it is quantized ({method}), and only float weights are supported")
    if not getattr(config.get_text_config(), "is_causal", True):
        raise ValueError("its config sets is_causal to false, so each token sees later ones")
    if is_native(config):
        return _native_shape(config)
    if fault := _fallback_fault(config):
        raise ValueError(f"its architecture, '{config.model_type}', is not supported: {fault}")
    return _common_shape(config.get_text_config())


def cache_argument(model: type) -> str | None:
    """What this version of transformers calls a model's KV cache."""
    accepted = inspect.signature(model.forward).parameters  # type: ignore[attr-defined]
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


def _fallback_fault(config: Any) -> str | None:
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "it is not a causal language model"
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text = config.get_text_config()
    # Transformers may pick another causal class than the saved one, such as Ministral's.
    classes = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), model.__name__}
    if getattr(text, "tie_word_embeddings", False) and getattr(text, "is_decoder", True):
        classes.add(MODEL_MAPPING_NAMES.get(config.model_type, ""))  # it lacks only the head
    if config.architectures and classes.isdisjoint(config.architectures):
        return f"it was saved as {config.architectures[0]}, not as {model.__name__}"
    kinds = set(getattr(text, "layer_types", None) or ()) - {FULL, SLIDING}
    kinds |= set(getattr(text, "attention_layers", None) or ()) - {"global"}
    if kinds:
        return f"it has {min(kinds)} layers"
    if any(hasattr(text, key) for key in _OTHER_STATE) or not cache_argument(model):
        return "it has no ordinary KV cache"
    positioned = "position_ids" in inspect.signature(model.forward).parameters
    if not positioned or getattr(text, "alibi", False):
        return "it takes no explicit positions, which a tree of drafts needs"
    return None


def _common_shape(config: Any) -> Shape:
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    kv_heads = 1 if getattr(config, "multi_query", False) else heads
    context, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length it changes keys that are cached
        context = min(context, rope["original_max_position_embeddings"])
    # An architecture with no such setting has no window, whatever a converted config says.
    slides = any(hasattr(type(config), key) for key in ("sliding_window", "layer_types"))
    window = (slides and getattr(config, "sliding_window", None)) or 0
    kinds = getattr(config, "layer_types", None) or [SLIDING] * layers
    return Shape(
        vocab=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        layers=layers,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or kv_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        context=context,
        windows=tuple(window if kind == SLIDING else 0 for kind in kinds),
    )


def _native_shape(config: Any) -> Shape:
    kind, rope = config.model_type, config.rope_parameters
    if other := set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}:
        raise ValueError(f"it has {min(other)} layers, which '{kind}' does not")
    biased = kind in ("llama", "qwen3") and config.attention_bias
    shape = replace(
        _common_shape(config),
        norm_eps=float(config.rms_norm_eps),
        rope_theta=float(rope["rope_theta"]),
        qkv_bias=biased or kind == "qwen2",
        out_bias=biased,
        mlp_bias=kind == "llama" and config.mlp_bias,
        head_norms=kind == "qwen3",
    )
    if (scaling := rope["rope_type"]) == "default":
        return shape
    if scaling not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"its rotary scaling, '{scaling}', is not supported")
    frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](config)
    context = shape.context
    if scaling in ("linear", "yarn"):  # many such configs state the length before scaling
        unscaled = rope.get("original_max_position_embeddings") or context
        context = max(context, int(unscaled * (rope.get("factor") or 1)))
    scaled = tuple(frequencies.tolist())
    return replace(shape, context=context, rope_frequencies=scaled, rope_gain=float(gain))
