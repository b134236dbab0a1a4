"""What DSpark adds to a DFlash checkpoint: a Markov head of two tables, and a confidence head."""

from typing import Any

import torch
import torch.nn.functional as F

from draftloop.drafters.trained.dflash import DFlash
from draftloop.registry.portable.layout import Found, Tensors

KEYS = "sample_from_anchor", "markov_rank", "enable_confidence_head", "projector_type"
W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_HEAD, _TABLE = "lm_head.weight", "markov_w1.own_embedding"
_OURS, _THEIRS = "confidence_head.", "confidence_head.proj."
_CHUNK = 4096  # tokens whose embeddings are widened at a time


def recognises(found: Found) -> bool:
    named = found.config.get("speculators_model_type"), found.config.get("architectures")
    return W1 in found.tensors or "dspark" in str(named).lower()


@torch.no_grad()
def write(drafter: DFlash, tensors: Tensors) -> dict[str, Any]:
    """Put the drafter's correction among `tensors` as tables. Returns the config's fields."""
    options, hidden = drafter.config, drafter.shape.hidden
    if options.correction == "tables":
        tensors[W1] = tensors.pop(_TABLE)
        tensors[_HEAD], tensors[W2] = tensors[_HEAD].tensor_split([hidden], 1)
    else:
        tokens = torch.arange(drafter.shape.vocab, device=drafter.embed.table().device)
        added = drafter.tensors()["correction.code_proj.weight"]
        tensors[W1] = torch.cat([drafter.markov_codes(x) for x in tokens.split(_CHUNK)])
        tensors[W2] = tensors[_HEAD] @ added
        del tensors["markov_in.weight"], tensors["markov_in.bias"]
        if (own := tensors.get(_OURS + "weight")) is not None:
            tensors[_OURS + "weight"] = torch.cat([own, own @ added], 1)
    for name in ("weight", "bias") if options.confidence else ():
        tensors[_THEIRS + name] = tensors.pop(_OURS + name)
    return {
        "architectures": ["Qwen3DSparkModel"],
        "markov_rank": options.correction_rank,
        "markov_head_type": "vanilla",
        "sample_from_anchor": options.from_anchor,
        **dict.fromkeys(
            ("enable_confidence_head", "confidence_head_with_markov"), options.confidence
        ),
    }


def read(found: Found) -> dict[str, Any]:
    """Its options. It also gives the tensors our names, once the draft vocabulary's are there."""
    stated, tensors = found.stated, found.tensors
    fixed = {"markov_head_type": "vanilla", "projector_type": "dspark", "logit_scale": 1}
    for key, ours in fixed.items():
        if (value := stated.get(key, default=ours)) != ours:
            raise ValueError(f"its {key} is {value!r}, which draftloop does not run in a DSpark")
    if rank := stated.need("markov_rank"):
        for name, rows in (W1, found.target.shape.vocab), (W2, len(tensors[_HEAD])):
            if name not in tensors or tensors[name].shape != (rows, rank):
                raise ValueError(f"its markov_rank is {rank}, and it has no {name} of that rank")
        tensors[_TABLE] = tensors.pop(W1)
        tensors[_HEAD] = torch.cat([tensors[_HEAD].float(), tensors.pop(W2).float()], 1)
    confidence = bool(stated.get("enable_confidence_head"))
    with_markov = stated.get("confidence_head_with_markov", default=found.by_speculators)
    for name in "weight", "bias":
        if (own := tensors.pop(_THEIRS + name, None)) is not None and confidence:
            blind = name == "weight" and not with_markov
            tensors[_OURS + name] = F.pad(own, (0, rank * blind))
    from_anchor = stated.get("sample_from_anchor", default=True)
    if stated.get("dspark_bonus_anchor", default=not from_anchor) == from_anchor:
        raise ValueError("its dspark_bonus_anchor contradicts its sample_from_anchor")
    return {
        "correction_rank": rank,
        "correction": "tables",
        "confidence": confidence,
        "from_anchor": bool(from_anchor),
    }
