"""What other engines' checkpoints have in common."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from draftloop.backends.slot import PLUGIN_FORMAT, STARTER
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.models.architectures import FULL, SLIDING
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

Format = Literal["vllm", "vllm-plugin", "sglang", "speculators"]
Tensors = dict[str, Tensor]
IMPORTED_PACE = 0.03  # of the learning rate, which suits a drafter that starts from nothing
# Copies of the target's weights that a trainer keeps, and tables that every loader computes anew.
_DERIVED = "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"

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
    *("base_model_name_or_path", "max_paths", "topk", "max_seq_len", STARTER),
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

    def check_fixed(self, but: Collection[str] = ()) -> None:
        for key, allowed in _FIXED.items():
            if key not in but and (value := self.get(key, default=allowed[0])) not in allowed:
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


@dataclass
class Written:
    config: dict[str, Any]
    tensors: Tensors
    method: str  # as vLLM calls it
    drafts: int  # per step
    notes: list[str] = field(default_factory=list)  # what the format could not hold
    tokenizer: bool = False  # whether the target's tokenizer is saved beside it


@dataclass
class Found:
    """A checkpoint to import. A reader refuses it by raising a ValueError with the reason."""

    folder: Path
    config: dict[str, Any]
    tensors: Tensors
    target: Target
    taps: tuple[int, ...] | None  # if the user gave them
    notes: list[str] = field(default_factory=list)

    @cached_property
    def stated(self) -> Stated:
        return Stated(self.config, self.notes)

    @property
    def by_speculators(self) -> bool:
        return "speculators_model_type" in self.config

    def rooted_window(self, shape: Shape) -> bool:
        """Whether a window ends at the root, as speculators trains it. Our own exports state it."""
        return bool(self.stated.get("rooted_window", default=self.by_speculators)) and any(
            shape.windows
        )

    def check_sizes(self, *hidden: str) -> None:
        """Refuse sizes that are not the target's. `hidden` are the keys for its hidden size."""
        shape = self.target.shape
        sizes = {"vocab_size": shape.vocab, "num_target_layers": shape.layers}
        for key, own in (dict.fromkeys(hidden, shape.hidden) | sizes).items():
            if (theirs := self.stated.get(key, default=own)) != own:
                raise ValueError(f"its {key} is {theirs}, and the target's is {own}")

    def boundaries(self, keys: Mapping[str, int], default: Sequence[int] = ()) -> tuple[int, ...]:
        """The taps. `keys` may state them, each with what turns its layer ids into boundaries."""
        readings = {
            key: tuple(at + offset for at in ids)
            for key, offset in keys.items()
            if (ids := self.stated.at(key))
        }
        if self.taps:
            self.notes += [
                f"--taps overrides its {k}." for k in readings if readings[k] != self.taps
            ]
            return self.taps
        if default and not readings:
            readings = {"its authors' default": tuple(default)}
        if len(set(readings.values())) > 1:
            fault = f"its keys disagree on the taps ({readings})"
        elif not readings:
            fault = "it states no taps"
        else:
            key, taps = next(iter(readings.items()))
            if list(taps) == sorted(taps):
                self.notes.append(f"Its taps are the boundaries {list(taps)}, from {key}.")
                return taps
            fault = f"its {key} does not ascend, and loaders differ on the order that this means"
        layers = self.target.shape.layers
        raise ValueError(
            f"{fault}. Pass --taps, with the layer boundaries that it was trained on. vLLM and "
            f"SGLang assume 2,{layers // 2},{layers - 3} for an EAGLE-3 that states none"
        )

    def own_embedding(self) -> bool:
        """Whether it has an embedding that is more than a rounded copy of the target's."""
        if (table := self.tensors.pop(_EMBEDDING, None)) is None:
            return False
        targets = self.target.embedding.cpu()
        if torch.equal(table.to(targets), targets) or torch.equal(table, targets.to(table)):
            return False
        self.tensors["own_embedding"] = table
        self.notes.append("Its embed_tokens is not the target's, so it drafts with its own.")
        return True

    def draft_vocabulary(self, *more: str) -> int:
        """Completes the tensors that name and score it, `more` among them. Returns its size."""
        tensors, vocab = self.tensors, self.target.shape.vocab
        if self.stated.get("has_own_lm_head") and _HEAD not in tensors:
            raise ValueError("it sets has_own_lm_head, and lacks lm_head.weight")
        size = next((len(tensors[name]) for name in (_HEAD, "d2t") if name in tensors), vocab)
        if size < vocab and "d2t" not in tensors:
            raise ValueError(f"its lm_head has {size} rows, and it lacks the tensor d2t")
        offsets = tensors.get("d2t", torch.zeros(size, dtype=torch.int64))
        if offsets.shape != (size,) or offsets.is_floating_point():
            raise ValueError(f"its d2t is not a whole number for each of lm_head's {size} rows")
        if (stated := self.stated.get("draft_vocab_size", default=size)) != size:
            raise ValueError(f"its draft_vocab_size is {stated}, and its lm_head has {size} rows")
        mask = tensors.get("t2d") if size < vocab else None  # else EAGLE leaves it unfilled
        self.set_vocabulary(offsets + torch.arange(size), [_HEAD, *more])
        if mask is not None and not torch.equal(mask.bool(), tensors["t2d"]):
            raise ValueError("its d2t and t2d name different tokens")
        if _HEAD not in tensors:
            tensors[_HEAD] = self.target.head_weight.cpu()[tensors["t2d"]]
        return size

    def fold(self, key: str, *suffixes: str) -> None:
        """Apply a setting that scales a result, by scaling the tensors that give that result."""
        if (scale := self.stated.get(key, default=1)) <= 0:
            raise ValueError(f"its {key} is {scale}, which is not positive")
        if scale != 1:
            names = [name for name in self.tensors if f".{name}".endswith(suffixes)]
            self.tensors |= {name: self.tensors[name].float() * scale for name in names}
            self.notes.append(f"Its {key} of {scale} is now part of its weights.")

    def set_vocabulary(self, tokens: Tensor, heads: Sequence[str]) -> None:
        """Set `d2t` and `t2d`, sorting the tokens and the rows of `heads` alike."""
        vocab, (tokens, order) = self.target.shape.vocab, tokens.long().sort()
        if len(tokens.unique()) < len(tokens) or tokens[0] < 0 or tokens[-1] >= vocab:
            raise ValueError(f"its draft vocabulary is not of different ids below {vocab}")
        self.tensors["d2t"] = tokens - torch.arange(len(tokens))
        self.tensors["t2d"] = torch.isin(torch.arange(vocab), tokens)
        for name in filter(self.tensors.__contains__, heads):
            if len(self.tensors[name]) == len(order):
                self.tensors[name] = self.tensors[name][order]

    def fill(self, drafter: TrainedDrafter) -> TrainedDrafter:
        """Load the tensors into `drafter`, refusing any that is missing, unknown or mis-sized."""
        self.stated.check_the_rest()
        wanted = drafter.tensors()
        tensors = {name: x for name, x in wanted.items() if name == "tap_scale"}
        tensors |= {name: x for name, x in self.tensors.items() if not name.endswith(_DERIVED)}
        lacking, unknown = sorted(wanted.keys() - tensors), sorted(tensors.keys() - wanted)
        faults = [f"it lacks {', '.join(lacking[:4])}"] if lacking else []
        faults += [f"it has the unknown {', '.join(unknown[:4])}"] if unknown else []
        faults += [
            f"{name} is {list(x.shape)}, not {list(wanted[name].shape)}"
            for name, x in tensors.items()
            if name in wanted and x.shape != wanted[name].shape
        ][:2]
        if faults:
            raise ValueError(f"its tensors are not those of {drafter.kind}: {'; '.join(faults)}")
        drafter.load_tensors(tensors)
        return drafter


def renamed(tensors: Tensors, prefixes: Mapping[str, str]) -> Tensors:
    def name(old: str) -> str:
        prefix = next((prefix for prefix in prefixes if old.startswith(prefix)), None)
        return old if prefix is None else prefixes[prefix] + old.removeprefix(prefix)

    sources: dict[str, str] = {}
    for old in tensors:
        if (first := sources.setdefault(name(old), old)) != old:
            raise ValueError(f"its tensors {first} and {old} are two names for one weight")
    return {new: tensors[old] for new, old in sources.items()}


def shared_tensors(drafter: TrainedDrafter, copies: bool = False) -> tuple[Tensors, list[str]]:
    """The drafter's tensors that another engine knows, and notes on what that loses."""
    ours = "tap_scale", "aligner.", *(() if copies else ("copy_head.",))
    tensors = {name: x for name, x in drafter.tensors().items() if not name.startswith(ours)}
    note = "The format has no place for the option copy, so fewer drafts will be accepted there."
    if not drafter.plain_weight:
        note += " For an export, distill with --set training.options.copy=false."
    if drafter.export and PLUGIN_FORMAT in drafter.export.formats:
        note += f" With draftloop's plugin in vLLM, --format {PLUGIN_FORMAT} keeps it."
    notes = [note] if drafter.config.copy and not copies else []
    if {0, drafter.target.shape.layers} & set(drafter.taps):
        notes.append("Engines may not collect taps at the first or last boundary as we do.")
    if getattr(drafter.config, "rooted_window", False):
        notes.append(
            "speculators trained it with a window that stays put while it drafts, and engines "
            "move the window with each draft. So a long text loses a few of its oldest tokens."
        )
    return renamed(tensors, {"own_embedding": _EMBEDDING}), notes


def layer_fields(drafter: TrainedDrafter, rope: dict[str, Any] | None) -> dict[str, Any]:
    """The config of the drafter's layers. `rope` is its `rope_parameters`, if they scale."""
    shape, source = drafter.shape, drafter.target.source
    if not shape.rope_frequencies:
        rope = {"rope_type": "default", "rope_theta": shape.rope_theta}
    elif rope is None:
        if shape.rope_frequencies != source.shape.rope_frequencies:
            raise ValueError("its rotary scaling is no longer known. Import it again")
        rope = source.settings()["rope_parameters"]
    rooted = getattr(drafter.config, "rooted_window", None)
    types = [SLIDING if window else FULL for window in shape.windows]
    return {
        "model_type": "qwen3" if shape.head_norms else "llama",
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": shape.norm_eps,
        "max_position_embeddings": source.shape.context,
        "attention_bias": shape.qkv_bias,
        "mlp_bias": shape.mlp_bias,
        "tie_word_embeddings": False,
        "layer_types": types,
        "sliding_window": max(shape.windows) or None,
        "use_sliding_window": any(shape.windows),
        **({"rooted_window": rooted} if any(shape.windows) and rooted is not None else {}),
        "rope_parameters": rope,
        "rope_theta": shape.rope_theta,
        "rope_scaling": rope if shape.rope_frequencies else None,
        **{key: source.settings().get(key) for key in ("bos_token_id", "eos_token_id")},
    }


def for_speculators(
    drafter: TrainedDrafter, drafts: int, method: str, **more: Any
) -> dict[str, Any]:
    """A speculators config. `more` joins the layers' settings, since vLLM passes on few others."""
    source, fields = drafter.target.source, layer_fields(drafter, drafter.config.rope) | more
    del fields["rope_theta"], fields["rope_scaling"]  # it reads only the newer spelling
    return {
        "speculators_model_type": method,
        "transformer_layer_config": fields,
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {
                "name_or_path": source.name,
                "architectures": source.settings().get("architectures") or [],
            },
        },
    }


def refuse_options(format_name: Format, options: Mapping[str, Any]) -> None:
    """Refuse an export that uses any of `options`, which the format cannot hold."""
    if used := [name for name, value in options.items() if value]:
        raise ValueError(f"the {format_name} format cannot hold its option {' or '.join(used)}")
