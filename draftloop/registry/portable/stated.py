"""The settings in another project's config.json. Each is read, refused or reported."""

from collections.abc import Collection, Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

# Where a setting may stand. As in vLLM and SGLang, the first that states it holds.
_SECTIONS, _LAYERS = ("dflash_config.", "eagle_config."), "transformer_layer_config."
_PLACES = *_SECTIONS, "", *(_LAYERS + section for section in _SECTIONS), _LAYERS

# Settings that change a drafter's arithmetic, each with the values that ours compute.
_FIXED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("hidden_act", "hidden_activation"), ("silu", "swish")),
    "attention_mode": ("gqa", "mha"),
    **dict.fromkeys(
        (
            *("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"),
            *("is_neox_style", "rope_is_neox_style"),
        ),
        (True,),
    ),
    **dict.fromkeys(
        (
            *("partial_rotary_factor", "output_multiplier", "logits_scaling"),
            *("embedding_multiplier", "residual_multiplier"),
        ),
        (1,),
    ),
    **dict.fromkeys(
        (
            *("sample_from_anchor", "shift_label", "pure_draft_prefix_len", "parallel_drafting"),
            *("projector_type", "markov_rank", "enable_confidence_head", "lilicorr_enabled"),
            *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
            *("attention_sink_bias", "add_swa_attention_sink_bias", "use_attn_output_gate"),
            *("final_logit_softcapping", "attn_logit_softcapping", "attention_multiplier"),
            *("use_gemma_norm", "zero_centered_gamma", "use_mtp_layernorm", "use_hc", "gating"),
            *("bias", "kv_lora_rank", "q_lora_rank", "rope_interleaved"),
        ),
        (False,),
    ),
}

# Settings that say how it was trained, saved or served, and not what it computes.
_INERT = {
    *PreTrainedConfig().to_dict(),
    *GenerationConfig().to_dict(),
    *(place.rstrip(".") for place in _PLACES),
    *("torch_dtype", "auto_map", "initializer_range", "attention_dropout", "pretraining_tp"),
    *("speculators_config", "speculators_model_type", "speculators_version", "has_no_defaults"),
    *("embed_requires_grad", "has_embed_tokens", "has_lm_head", "tie_word_embeddings"),
    *("base_model_name_or_path", "max_paths", "topk", "max_seq_len"),
}


def _section(config: Mapping[str, Any], place: str) -> Mapping[str, Any]:
    for key in place.split(".")[:-1]:
        config = config.get(key) or {}
    return config


class Stated:
    """A config's settings. It notes those asked for, so that `check_the_rest` knows the others."""

    def __init__(self, config: Mapping[str, Any], notes: list[str]) -> None:
        self._notes, self._asked = notes, set[str]()
        self._values = {
            place + key: value
            for place in _PLACES
            for key, value in _section(config, place).items()
            if value is not None
        }

    def at(self, name: str) -> Any:
        """The setting of exactly this dotted name, for a key whose meaning depends on its place."""
        self._asked.add(name)
        return self._values.get(name)

    def get(self, *keys: str, default: Any = None) -> Any:
        """A setting from any place. Of several spellings, the first that is stated holds."""
        names = (place + key for key in keys for place in _PLACES)
        stated = [name for name in names if self.at(name) is not None]
        if not stated:
            return default
        value = self._values[stated[0]]
        overridden = (name for name in stated if self._values[name] != value)
        self._notes += [f"Its {stated[0]} overrides its {name}." for name in overridden]
        return value

    def need(self, *keys: str) -> Any:
        if (value := self.get(*keys)) is None:
            raise ValueError(f"its config.json does not state {' or '.join(keys)}")
        return value

    def check_fixed(self) -> None:
        for key, allowed in _FIXED.items():
            if (value := self.get(key, default=allowed[0])) not in allowed:
                hint = ". Its layers must use SiLU" if "silu" in allowed else ""
                raise ValueError(f"its {key} is {value!r}, which draftloop does not run{hint}")

    def rest(self, known: Collection[str] = ()) -> list[str]:
        """The settings that may matter, and that nothing has asked for."""
        unasked = (name for name in self._values if name not in self._asked and name not in known)
        return [name for name in unasked if name.rpartition(".")[2] not in _INERT]

    def check_the_rest(self) -> None:
        """Refuse unknown keys in a method's own section, and note the rest: trainers copy those."""
        rest = self.rest()
        if own := [name for name in rest if name.removeprefix(_LAYERS).startswith(_SECTIONS)]:
            raise ValueError(
                f"it sets {', '.join(own)}, which draftloop does not know. "
                "If that does not change what it computes, remove it from config.json"
            )
        if rest:
            self._notes.append(f"These settings are unknown, and were not used: {', '.join(rest)}.")
