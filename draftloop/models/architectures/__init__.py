"""The architectures that the native decoder runs, and which models are refused."""

import inspect
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from draftloop.models.architectures.base import FULL, SLIDING, Architecture, common_shape
from draftloop.models.architectures.gemma3 import Gemma3
from draftloop.models.architectures.gpt_oss import GptOss
from draftloop.models.architectures.granite import Granite, GraniteMoe
from draftloop.models.architectures.granite_hybrid import GraniteHybrid
from draftloop.models.architectures.idefics3 import Idefics3
from draftloop.models.architectures.llama import Llama
from draftloop.models.architectures.mamba2 import Mamba2
from draftloop.models.architectures.mistral import Mistral
from draftloop.models.architectures.mixtral import Mixtral
from draftloop.models.architectures.qwen2 import Qwen2
from draftloop.models.architectures.qwen3 import Qwen3
from draftloop.models.architectures.qwen3_5 import Qwen35, Qwen35Moe
from draftloop.models.architectures.qwen3_moe import Qwen3Moe
from draftloop.models.layers.shape import Shape
from draftloop.models.quantization import quantization_refusal, stated_quantization

ARCHITECTURES = {
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteHybrid,
    "idefics3": Idefics3,
    "llama": Llama,
    "mamba2": Mamba2,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
}  # by model_type
# vLLM's own models for these give no hidden states. Its transformers back end does.
VLLM_UNTAPPED = {
    *("gemma2", "gemma3_text", "mixtral", "gpt2", "opt", "falcon", "cohere", "cohere2"),
    *("glm4", "glm4_moe", "exaone4", "nemotron", "ernie4_5_moe"),
}
_LAYER_SIZES = {"head_dim", "intermediate_size", "num_attention_heads", "num_key_value_heads"}
_OTHER_STATE = ("kv_lora_rank", "state_size", "mamba_d_state", "lru_width", "rescale_every")


def native_architecture(config: Any) -> Architecture | None:
    """The architecture that runs this config, or None if the transformers fallback must."""
    listed = ARCHITECTURES.get(config.model_type)
    return listed(config) if listed and listed(config).is_native() else None


def read_shape(config: Any) -> Shape:
    """The model's shape. Raises a ValueError, with the reason, if no drafter can be made for it."""
    if not getattr(config.get_text_config(), "is_causal", True):
        raise ValueError("its config sets is_causal to false, so each token sees later ones")
    if architecture := native_architecture(config):
        return architecture.drafters_shape()
    unsupported = f"its architecture, '{config.model_type}', is not supported"
    if fault := _not_causal(config):
        raise ValueError(f"{unsupported}: {fault}")
    text = config.get_text_config()
    try:
        return common_shape(text.per_layer_config[0] if _varying_sizes(text) else text)
    except AttributeError as error:  # it lacks a size that a drafter's layers take from it
        raise ValueError(f"{unsupported}: {_fallback_fault(config) or error}") from error


def engine_refusal(config: Any) -> str | None:
    """Why our engine would run this model wrongly. Drafters can still be trained for it."""
    if scheme := stated_quantization(config):
        native = native_architecture(config)
        return quantization_refusal(scheme, native.quantizations if native else ())
    fault = None if native_architecture(config) else _fallback_fault(config)
    return fault and f"it is a '{config.model_type}' model, and {fault}"


def cache_argument(model: type) -> str | None:
    """What this version of transformers calls a model's KV cache."""
    accepted = inspect.signature(model.forward).parameters  # type: ignore[attr-defined]
    return next((name for name in ("cache", "past_key_values") if name in accepted), None)


def _not_causal(config: Any) -> str | None:
    text = config.get_text_config()
    causal = any(type(x) in MODEL_FOR_CAUSAL_LM_MAPPING for x in (config, text))
    if config.is_encoder_decoder or not causal:
        return "it is not a causal language model in transformers"
    generates = all(name.endswith("Generation") for name in config.architectures or ())
    multimodal = text is not config and generates
    return None if multimodal else _saved_otherwise(config)


def _varying_sizes(config: Any) -> set[str]:
    return _LAYER_SIZES.intersection(getattr(config, "per_layer_attributes", None) or ())


def _saved_otherwise(config: Any) -> str | None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "its language model is only a part of it"
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text = config.get_text_config()
    # Transformers may pick another causal class than the saved one, such as Ministral's.
    classes = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), model.__name__}
    if getattr(text, "tie_word_embeddings", False) and getattr(text, "is_decoder", True):
        classes.add(MODEL_MAPPING_NAMES.get(config.model_type, ""))  # it lacks only the head
    if config.architectures and classes.isdisjoint(config.architectures):
        return f"it was saved as {config.architectures[0]}, not as {model.__name__}"
    return None


def _fallback_fault(config: Any) -> str | None:
    if fault := _saved_otherwise(config):
        return fault
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text = config.get_text_config()
    if varying := _varying_sizes(text):
        return f"its layers differ in {min(varying)}"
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
