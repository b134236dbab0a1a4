"""How a transformers config becomes a shape and layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftloop.models.decoder import Layer
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.scaling import Scaling
from draftloop.models.layers.shape import Shape

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"


class Architecture:
    """A model of standard layers, with no biases. A subclass states where its own differ."""

    gain_offset = 0.0  # what every norm adds to its stored gain
    quantizations: tuple[str, ...] = ("fp8", "fbgemm_fp8", "compressed-tensors")  # by quant_method
    transposed_experts = False  # whether float ones are stored as [experts, inputs, outputs]
    standard = True  # False if a `Shape` cannot describe its layers, so no drafter borrows them
    layers_on_demand = False  # whether they are fetched only to be run, and are in no fingerprint

    def __init__(self, config: Any) -> None:
        self.config = config

    def is_native(self) -> bool:
        """Whether these layers can run this config. The transformers fallback runs the rest."""
        return (
            not getattr(self.config, "is_heterogeneous", False)  # it has a per_layer_config
            and self.config.hidden_act == "silu"
            and self.config.rope_parameters.get("partial_rotary_factor", 1) == 1
        )

    def shape(self) -> Shape:
        return with_rotary(unrotated_shape(self.config), self.config)

    def drafters_shape(self) -> Shape:
        """What drafters and the fingerprint are built from, so it may never change.

        Unless the layers are standard, it has only their sizes, as under the transformers fallback.
        """
        own = self.shape()
        return own if self.standard else replace(common_shape(self.config), context=own.context)

    def scaling(self) -> Scaling:
        return Scaling()

    def layers(self, shape: Shape) -> Sequence[Layer]:
        return [DecoderLayer(shape, window) for window in shape.windows]


class Hybrid(Architecture):
    """A model with recurrent layers.

    Stored drafters were distilled for such models through vLLM, and hold a fingerprint of the
    weights outside the layers.
    """

    standard = False
    layers_on_demand = True

    def is_native(self) -> bool:
        return (
            not getattr(self.config, "is_heterogeneous", False)
            and self.config.hidden_act == "silu"
            and set(self.config.layer_types) <= {FULL, RECURRENT}
        )

    def drafters_shape(self) -> Shape:
        return common_shape(self.config)


def common_shape(config: Any) -> Shape:
    """The sizes and windows, which the transformers fallback needs too."""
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


def unrotated_shape(config: Any) -> Shape:
    """`common_shape`, with the norms' epsilon."""
    if other := set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}:
        raise ValueError(f"it has {min(other)} layers, which '{config.model_type}' does not")
    return replace(common_shape(config), norm_eps=float(config.rms_norm_eps))


def with_rotary(shape: Shape, config: Any, layer_type: str | None = None) -> Shape:
    """The shape with the config's rotary settings, which some state for each `layer_type`."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    shape = replace(shape, rope_theta=float(rope["rope_theta"]))
    if (scaling := rope["rope_type"]) == "default":
        return shape
    if scaling not in ROPE_INIT_FUNCTIONS:
        raise ValueError(f"its rotary scaling, '{scaling}', is not supported")
    frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](config, layer_type=layer_type)
    context = shape.context
    if scaling in ("linear", "yarn"):  # many such configs state the length before scaling
        unscaled = rope.get("original_max_position_embeddings") or context
        context = max(context, int(unscaled * (rope.get("factor") or 1)))
    scaled = tuple(frequencies.tolist())
    return replace(shape, context=context, rope_frequencies=scaled, rope_gain=float(gain))
