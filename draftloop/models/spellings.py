"""The other names and layouts under which checkpoints store our decoder's tensors."""

import re
from collections.abc import Container

from draftloop.models.decoder import Size, is_matrix

_RESPELLED = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.",  # beside a vision tower
    r"^language_model\.(?=lm_head)": "",
    r"^model\.text_model\.": "model.",  # SmolVLM
    r"^backbone\.embeddings?\.": "model.embed_tokens.",  # Mamba-2
    r"^backbone\.norm_f\.": "model.norm.",
    r"^backbone\.(layers\.\d+)\.norm\.": r"model.\1.input_layernorm.",
    r"^backbone\.": "model.",
    r"(?<=\d)\.(linear_attn|mamba)\.": ".mixer.",  # Qwen3.5 and Granite 4
    r"\.shared_mlp\.input_linear\.": ".mlp.shared_expert.gate_up_proj.",
    r"\.shared_mlp\.output_linear\.": ".mlp.shared_expert.down_proj.",
    r"\.block_sparse_moe\.": ".mlp.",  # Mixtral and Granite
    r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",  # Granite
    r"\.input_linear\.weight": ".experts.gate_up_proj",
    r"\.output_linear\.weight": ".experts.down_proj",
    r"(?<=\d)\.w1\.": ".gate_proj.",  # one of Mixtral's experts
    r"(?<=\d)\.w2\.": ".down_proj.",
    r"(?<=\d)\.w3\.": ".up_proj.",
}
_OF_EACH_EXPERT = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_BASE_MODEL = "model."


def respelled(key: str) -> str:
    """A stored tensor's name, as our layers spell it."""
    for theirs, ours in _RESPELLED.items():
        key = re.sub(theirs, ours, key)
    return key


def spellings(name: str) -> set[str]:
    """A base model is saved without the prefix, and a wrapped one with a second."""
    return {name, name.removeprefix(_BASE_MODEL), _BASE_MODEL + name}


def stored_parts(name: str, size: Size, stored: Container[str]) -> dict[str, Size]:
    """The tensors whose rows make up this one: itself, unless each expert is stored apart."""
    if len(size) < 3 or not is_matrix(name, size) or any(x in stored for x in spellings(name)):
        return {name: size}
    (experts, outputs, inputs), (owner, _, leaf) = size, name.rpartition(".")
    parts = _OF_EACH_EXPERT[leaf]
    names = (f"{owner}.{expert}.{part}.weight" for expert in range(experts) for part in parts)
    return dict.fromkeys(names, (outputs // len(parts), inputs))
