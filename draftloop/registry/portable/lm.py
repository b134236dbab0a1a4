"""A draft model: an ordinary Hugging Face folder, with the target's tokenizer."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig

from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.trained.lm import LanguageModel
from draftloop.errors import UserError
from draftloop.models.decoder import EMBEDDING, HEAD, tensor_sizes
from draftloop.models.source import Source
from draftloop.registry.portable.layout import (
    Format,
    Found,
    Written,
    layer_fields,
    refuse_options,
    shared_tensors,
)

_DRAFTS = 4
# Transformers reads these in some families only, or under a newer name.
_OTHER_KEYS = {
    *("rope_theta", "rope_scaling", "head_dim", "mlp_bias", "attention_bias"),
    *("layer_types", "use_sliding_window"),
}


def recognises(names: Collection[str]) -> bool:
    """Whether the tensors have an embedding or a head, and none that takes hidden states."""
    tables = "embed_tokens.weight", "wte.weight", HEAD
    return "fc.weight" not in names and any(name.endswith(tables) for name in names)


def write(drafter: LanguageModel, format_name: Format) -> Written:
    options, (own, notes) = drafter.config, shared_tensors(drafter)
    refuse_options(format_name, {"parallel": options.parallel})
    config = _settings(drafter)
    tensors = {
        f"model.{name}": x for name, x in own.items() if name.startswith(("layers.", "norm."))
    }
    tensors[EMBEDDING] = drafter.embed.table()
    if not config["tie_word_embeddings"]:
        tensors[HEAD] = drafter.head.table()
    if len(drafter.head.d2t) < len(drafter.head.t2d):
        notes.append("A draft model has no draft vocabulary, and will also score untrained tokens.")
    return Written(config, tensors, "draft_model", _DRAFTS, notes, tokenizer=True)


def _settings(drafter: LanguageModel) -> dict[str, Any]:
    """A config for what it computes, as the family of transformers that can state that."""
    options, shape = drafter.config, drafter.shape
    fields = layer_fields(drafter, options.rope or _former_rope(drafter))
    tied = options.tied if options.model else drafter.target.source.ties_head
    fields |= {"vocab_size": len(drafter.head.t2d), "tie_word_embeddings": tied}
    fields["max_position_embeddings"] = shape.context
    if shape.qkv_bias and not shape.out_bias:
        fields["model_type"] = "qwen2"
        del fields["attention_bias"]
    elif any(shape.windows) and not shape.head_norms:  # its layers all have the window
        fields["model_type"] = "mistral"
        del fields["layer_types"]
    return fields | {"architectures": [f"{fields['model_type'].title()}ForCausalLM"]}


def _former_rope(drafter: LanguageModel) -> dict[str, Any] | None:
    """The rotary scaling that a format 1 checkpoint lacks, from its model if that is at hand."""
    if (model := drafter.config.model) and drafter.shape.rope_frequencies:
        with suppress(UserError):
            if (source := Source(model)).shape == drafter.shape:
                return source.settings()["rope_parameters"]
    return None


def read(found: Found) -> TrainedDrafter:
    target = found.target
    if not any(path.name.startswith(("tokenizer", "vocab")) for path in found.folder.iterdir()):
        raise ValueError("it has no tokenizer, so its ids cannot be compared. Save one beside it")
    options = LanguageModel.settled(target, LanguageModel.Config(model=str(found.folder)))
    assert options.shape is not None
    size = min(options.shape.vocab, target.shape.vocab)  # it drafts no id that either lacks
    drafter = LanguageModel(target, replace(options, vocab_size=size, copy=False))
    with torch.no_grad():
        drafter.start([])
        drafter.head.lm_head.weight.copy_(drafter.head.table()[:size])
    used = {name.removeprefix("model.") for name in tensor_sizes(options.shape)}
    known = AutoConfig.for_model(found.config["model_type"]).to_dict()
    unused = [*sorted(found.tensors.keys() - used), *found.stated.rest(known.keys() | _OTHER_KEYS)]
    if unused:
        found.notes.append(f"As in transformers, these are not used: {', '.join(unused)}.")
    return drafter
