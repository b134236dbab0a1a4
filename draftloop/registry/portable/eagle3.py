"""EAGLE-3, in the plain layout of vLLM and SGLang, in our plugin's, and in that of speculators."""

from collections.abc import Collection
from typing import Literal

from draftloop.backends.slot import COPYING_METHOD, PLUGIN_FORMAT
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.models.architectures import FULL
from draftloop.registry.portable.layers import read_layers
from draftloop.registry.portable.layout import (
    IMPORTED_PACE,
    Format,
    Found,
    Written,
    for_speculators,
    layer_fields,
    refuse_options,
    renamed,
    shared_tensors,
)

_TAPS = "eagle_aux_hidden_state_layer_ids"
_TAP_KEYS = {
    _TAPS: 0,
    f"eagle_config.{_TAPS}": 1,
    "eagle_config.layer_ids": 0,
    "target_layer_ids": 1,
}
_LONGEST_MATCH = "draftloop_longest_match"
_NO_WINDOW = {"layer_types": [FULL], "sliding_window": None, "use_sliding_window": False}
_OLDER_NORMS = {f"aux_norm_{x}.": f"fc_norm.{n}." for n, x in enumerate(("low", "mid", "high"))}


def recognises(names: Collection[str]) -> bool:
    return "midlayer.hidden_norm.weight" in names or "layers.0.hidden_norm.weight" in names


def write(drafter: Eagle3, format_name: Format) -> Written:
    options, shape, copies = drafter.config, drafter.shape, format_name == PLUGIN_FORMAT
    if copies and not options.copy:
        raise ValueError(f"it has no copy head for {format_name} to keep. Use --format vllm")
    tensors, notes = shared_tensors(drafter, copies)
    taps, width = len(drafter.taps), drafter.target.shape.hidden
    newer = {
        "norm_output": options.norm_output,
        "norm_before_fc": options.tap_norm == "joined",
        "fc_norm": options.tap_norm == "each",
    }
    if format_name == "sglang":
        unheld = {
            "norm_before_residual": options.norm_before_residual,
            "layers": shape.layers > 1,
            "shape (Qwen3's layers)": shape.head_norms,
            "shape (biases)": shape.qkv_bias or shape.mlp_bias,
            "shape (a sliding window)": any(shape.windows) and not options.window,
            "own_embedding (embed_tokens)": options.own_embedding and shape.hidden == width,
        }
        refuse_options(format_name, unheld)
        notes += [f"SGLang 1.0 reads {key}, and older ones may not." for key in newer if newer[key]]
    if shape.hidden % shape.heads and not shape.head_norms:
        raise ValueError(
            f"a Llama config cannot have {shape.heads} heads in {shape.hidden} channels"
        )
    if taps != 3:
        notes.append("Older releases of vLLM and SGLang read exactly three taps.")
    if len(drafter.head.d2t) == shape.vocab:  # vLLM then has no place for d2t, and fails on it
        del tensors["d2t"], tensors["t2d"]
    names = _layer_names(shape.layers) | _norm_names(options.tap_norm)
    config = newer | {
        "norm_before_residual": options.norm_before_residual,
        "draft_vocab_size": len(drafter.head.d2t),
        _TAPS: list(drafter.taps),
    }
    if copies:
        config[_LONGEST_MATCH] = options.longest_match
    if format_name == "speculators":
        refuse_options(format_name, {"shape (target_hidden_size)": shape.hidden != width})
        config |= for_speculators(drafter, options.unroll, "eagle3", num_aux_hidden_states=taps)
        config["architectures"] = ["Eagle3DraftModel"]
        tensors["embed_tokens.weight"] = drafter.embed.table()
    else:
        nested = {_TAPS: [tap - 1 for tap in drafter.taps], "use_aux_hidden_state": True}
        config |= layer_fields(drafter, options.rope) | {"eagle_config": nested}
        config["target_hidden_size"] = width
        config["architectures"] = [
            "Eagle3Qwen3ForCausalLM" if shape.head_norms else "LlamaForCausalLMEagle3"
        ]
        if shape.layers == 1 and not shape.head_norms:  # the only name that older SGLang knows
            del names["midlayer."]
        if format_name == "sglang" and options.window:
            config |= _NO_WINDOW
            del config["rooted_window"]
            notes.append(
                "SGLang runs it with no window, so long prompts get fewer drafts accepted."
            )
        if format_name == "sglang" and drafter.taps[0] != 2:
            notes.append("Some of SGLang's models misread taps that do not begin at boundary 2.")
    method = COPYING_METHOD if copies else "eagle3"
    return Written(config, renamed(tensors, names), method, options.unroll, notes)


def read(found: Found) -> TrainedDrafter:
    options = read_options(found)
    # With norm_output the final norm also feeds the next step, which the scale must not reach.
    found.fold("logit_scale", ".lm_head.weight" if options.norm_output else ".norm.weight")
    return found.fill(Eagle3(found.target, options))


def read_options(found: Found) -> Eagle3.Config:
    stated, tap_norm = found.stated, _tap_norm(found)
    stated.check_fixed()
    if not stated.get("is_causal", default=True):
        raise ValueError("its is_causal is false, and an EAGLE-3 attends causally")
    if found.by_speculators:  # vLLM and speculators have opposite defaults
        stated.need("norm_before_residual")
    # It may be narrower or wider than the target, if it says so and borrows nothing.
    apart = {"embed_tokens.weight", "lm_head.weight"} <= found.tensors.keys()
    apart = apart and stated.get("target_hidden_size") is not None
    found.check_sizes("target_hidden_size", *(() if apart else ("hidden_size",)))

    names = _layer_names(stated.need("num_hidden_layers")) | _norm_names(tap_norm)
    ours = {theirs: ours for ours, theirs in names.items()} | _OLDER_NORMS
    tensors = found.tensors = renamed(found.tensors, ours)
    if stated.get("tie_word_embeddings") and "embed_tokens.weight" in tensors:
        tensors.setdefault("lm_head.weight", tensors["embed_tokens.weight"])
    shape, rope = read_layers(found, "midlayer.", "midlayer.self_attn.q_norm.weight" in tensors)
    taps = found.boundaries(_TAP_KEYS)
    if (count := stated.get("num_aux_layers", "num_aux_hidden_states")) not in (None, len(taps)):
        raise ValueError(f"its num_aux_hidden_states is {count}, and it has {len(taps)} taps")
    longest_match = stated.get(_LONGEST_MATCH)
    return Eagle3.Config(
        vocab_size=found.draft_vocabulary(),
        copy=longest_match is not None,
        longest_match=longest_match or Eagle3.Config.longest_match,
        pace=IMPORTED_PACE,
        feature_loss=0.0,
        taps=taps,
        layers=shape.layers,
        shape=shape,
        rope=rope,
        own_embedding=found.own_embedding(),
        rooted_window=found.rooted_window(shape),
        tap_norm=tap_norm,
        norm_before_residual=bool(stated.get("norm_before_residual")),
        norm_output=bool(stated.get("norm_output")),
    )


def _tap_norm(found: Found) -> Literal["none", "joined", "each"]:
    joined = found.stated.get("norm_before_fc")
    each = any([found.stated.get("fc_norm"), found.stated.get("use_aux_norm")])
    if joined and each:
        raise ValueError("it sets both norm_before_fc and fc_norm, and draftloop runs one or none")
    return "joined" if joined else "each" if each else "none"


def _layer_names(layers: int) -> dict[str, str]:
    return {"midlayer.": "layers.0."} | {
        f"upper.{n - 1}.": f"layers.{n}." for n in range(1, layers)
    }


def _norm_names(tap_norm: str) -> dict[str, str]:
    return {"fc_norm.0.": "input_norm."} if tap_norm == "joined" else {}
