"""DFlash, JetSpec and DSpark, in the plain layout of vLLM and SGLang, and in speculators'."""

from collections.abc import Collection

import torch

from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.trained.dflash import DFlash
from draftloop.models.architectures import SLIDING
from draftloop.models.layers.shape import Shape
from draftloop.registry.portable import dspark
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

_TAPS = "aux_hidden_state_layer_ids"
_TAP_KEYS = {
    _TAPS: 0,
    "dflash_config.target_layer_ids": 1,
    "target_layer_ids": 1,
    "eagle_aux_hidden_state_layer_ids": 0,
    "dflash_config.layer_ids": 0,
}
_OTHER_NAMES = {
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
}


def recognises(names: Collection[str]) -> bool:
    return "hidden_norm.weight" in names or "encoder.output_norm_enc.weight" in names


def write(drafter: DFlash, format_name: Format) -> Written:
    options, shape, (tensors, notes) = drafter.config, drafter.shape, shared_tensors(drafter)
    tensors = {k: x for k, x in tensors.items() if not k.startswith(("path.", "correction."))}
    sliding, every, causal = _sliding(shape), tuple(range(shape.layers)), options.causal_layers
    head, rank = drafter.head, options.correction_rank
    own, sliced = head.lm_head.weight[:, : shape.hidden], head.table()[head.vocabulary]
    size, own_head = len(head.d2t), not torch.equal(own.bfloat16().cpu(), sliced.bfloat16().cpu())
    sglang, speculators = format_name == "sglang", format_name == "speculators"
    unheld = {
        "correction_rank": rank and (sglang or options.correction == "slot"),
        "confidence": options.confidence and (sglang or options.correction == "slot" or not rank),
        "from_anchor": options.from_anchor and (sglang or not rank),
        "causal_layers": causal not in ((), sliding, () if speculators else every),
        "shape (mlp_bias)": shape.mlp_bias,
        "own_embedding (embed_tokens)": sglang and options.own_embedding,
        "lm_head, which is not the target's": sglang and own_head and size < shape.vocab,
    }
    refuse_options(format_name, unheld)
    for name, bare in ("path_width", 0), ("passes", 1):
        if getattr(options, name) > bare:
            notes.append(
                f"The format has no place for the option {name}, so it drafts from one bare pass "
                f"there, of at most {drafter.slots} tokens. For an export, distill with "
                f"--set training.options.{name}={bare}."
            )
    if 0 < len(sliding) < shape.layers:
        notes.append("It mixes sliding and full layers, which some releases of vLLM misread.")
    if sglang and size < shape.vocab:
        notes.append("SGLang has no draft vocabulary, and will also score untrained tokens.")
        size = shape.vocab
    block = {"block_size": options.block_size, "mask_token_id": options.mask_token}
    config = {"architectures": ["DFlashDraftModel"], "draft_vocab_size": size, **block}
    method, more = ("dspark", dspark.write(drafter, tensors)) if rank else ("dflash", {})
    if size == shape.vocab:
        del tensors["d2t"], tensors["t2d"]
        if own_head:
            config["has_own_lm_head"] = True
        else:
            del tensors["lm_head.weight"]
    if speculators:
        config |= for_speculators(drafter, drafter.slots, method) | {_TAPS: list(drafter.taps)}
        config |= {"sample_from_anchor": False, "sliding_window_non_causal": not causal}
        if options.own_embedding or "has_own_lm_head" in config:
            notes.append("vLLM uses its embedding and head, but speculators loads the target's.")
    else:
        nested = block | {"target_layer_ids": [tap - 1 for tap in drafter.taps]}
        if causal in ((), every):
            nested["causal"] = bool(causal)
        if causal == every:  # as JetSpec spells it
            nested["causal_head"] = True
        if rank:
            config["target_layer_ids"] = nested["target_layer_ids"]
        if causal != sliding:  # the only spelling that SGLang reads
            config["is_causal"] = bool(causal)
        config |= layer_fields(drafter, options.rope) | {"dflash_config": nested}
        config["num_target_layers"] = drafter.target.shape.layers
    return Written(config | more, tensors, method, drafter.slots, notes)


def read(found: Found) -> TrainedDrafter:
    if (found.folder / "mask_embedding.pt").exists():
        raise ValueError("it has a mask_embedding.pt, and nothing is ever unpickled")
    options = read_options(found)
    found.fold("logit_scale", ".norm.weight")
    found.fold("attention_value_scale", ".v_proj.weight", ".v_proj.bias")
    return found.fill(DFlash(found.target, options))


def read_options(found: Found) -> DFlash.Config:
    stated, sparked = found.stated, dspark.recognises(found)
    stated.check_fixed(but=dspark.KEYS if sparked else ())
    found.check_sizes("hidden_size", "target_hidden_size")
    found.tensors = renamed(found.tensors, _OTHER_NAMES)
    swa = bool(stated.get("use_swa")), stated.get("swa_window_size")
    shape, rope = read_layers(found, "layers.0.", True, *swa)
    size = stated.need("block_size")
    if 0 < max(shape.windows) < size and not found.rooted_window(shape):
        raise ValueError("its sliding_window is below its block_size, and loaders differ on that")
    return DFlash.Config(
        vocab_size=found.draft_vocabulary(dspark.W2),
        path_width=0,
        copy=False,
        pace=IMPORTED_PACE,
        taps=found.boundaries(_TAP_KEYS, _default_taps(found, shape.layers)),
        layers=shape.layers,
        block_size=size,
        mask_token=_mask_token(found),
        shape=shape,
        rope=rope,
        own_embedding=found.own_embedding(),
        rooted_window=found.rooted_window(shape),
        causal_layers=_causal_layers(found, shape),
        **dspark.read(found) if sparked else {},
    )


def _sliding(shape: Shape) -> tuple[int, ...]:
    return tuple(at for at, window in enumerate(shape.windows) if window)


def _causal_layers(found: Found, shape: Shape) -> tuple[int, ...]:
    stated = found.stated
    bidirectional = stated.get("sliding_window_non_causal")
    if (causal := stated.get("is_causal", "causal", "causal_head")) is not None:
        return tuple(range(shape.layers)) if causal else ()
    if stated.get("use_swa") and SLIDING not in stated.get("layer_types", default=()):
        return ()  # a window that only use_swa gives does not make a layer causal
    return () if bidirectional else _sliding(shape)


def _default_taps(found: Found, layers: int) -> list[int]:
    """The original code's and SGLang's taps: one for each layer, spread over the target's."""
    depth = found.target.shape.layers
    if found.by_speculators:
        return []
    if layers == 1:
        return [depth // 2 + 1]
    return [round(1 + n * (depth - 4) / (layers - 1)) + 1 for n in range(layers)]


def _mask_token(found: Found) -> int:
    """The mask token's id. SGLang's configs may give the token by name."""
    named = found.target.source.tokenizer.get_vocab().get(found.stated.get("mask_token"))
    if named is None:
        return found.stated.need("mask_token_id")
    return found.stated.get("mask_token_id", default=named)
