"""Between a server's slot and our drafters: the options that fit it, and the export to send it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from draftloop.backends.slot import EMBEDDING, HEAD, PLUGIN_FORMAT, WEIGHTS, DrafterSlot
from draftloop.drafters.base import Drafter
from draftloop.drafters.device.plugin_head import PluginHead
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.registry.portable import LAYOUTS, export_drafter
from draftloop.registry.portable.layout import Found

_LAYER_TRAITS = "shape", "rope", "layers", "taps", "vocab_size"
_SHAPING = {
    "eagle3": (*_LAYER_TRAITS, "tap_norm", "norm_before_residual", "norm_output"),
    "dflash": (*_LAYER_TRAITS, "mask_token", "causal", "causal_layers"),
}
_DSPARK = "correction_rank", "confidence", "from_anchor"
BARE = {"eagle3": {}, "dflash": {"path_width": 0, "passes": 1}}  # what every export leaves out


def chain_options(kind: str, length: int) -> dict[str, Any]:
    """The options that change no tensor that the server reads, set as it drafts.

    vLLM's DFlash block is as long as its chain, whatever the drafter's config states.
    """
    chain = {"unroll": length} if kind == "eagle3" else {"block_size": length + 1}
    return chain | BARE[kind] | {"rooted_window": False}


def slot_options(slot: DrafterSlot, target: Target) -> dict[str, Any]:
    """The options that a new drafter needs to fit the slot, found as an import would find them."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in slot.tensors.items()}
    tensors["d2t"] = torch.zeros(slot.vocab_size, dtype=torch.int64)
    tensors.pop(EMBEDDING, None)
    tensors.setdefault(HEAD, torch.empty(slot.vocab_size, 0, device="meta"))
    found = Found(Path(), slot.config, tensors, target, slot.taps)
    try:
        options = LAYOUTS[slot.method].read_options(found)
    except ValueError as error:
        raise UserError(
            f"No drafter can be trained in the shape that the servers were started with: {error}. "
            "Restart them with the command that `draftloop export starter DIR` prints."
        ) from error
    shaping = {name: getattr(options, name) for name in _SHAPING[slot.method]}
    if slot.method == "eagle3":  # as an option, an export for SGLang can leave the window out
        shaping["window"] = min(options.shape.windows) or None
    shaping["copy"] = slot.copies
    if slot.copies:
        shaping["longest_match"] = options.longest_match
    return shaping | chain_options(slot.method, slot.draft_tokens)


def exported_part(drafter: Any) -> Any:
    """The drafter, or the part of a hybrid that an export holds. None if no format holds it."""
    return next((part for part in getattr(drafter, "parts", [drafter]) if part.export), None)


def can_copy(drafter: Drafter) -> bool:
    """Whether the plugin can run a drafter with its copy head."""
    own = exported_part(drafter)
    return own is not None and PLUGIN_FORMAT in own.export.formats and own.config.copy


def as_served(drafter: Drafter, length: int, copies: bool, **options: Any) -> Drafter:
    """A copy of a drafter, with only what a server would use of it for a chain of that length."""
    own, copies = exported_part(drafter), copies and can_copy(drafter)
    chain = chain_options(own.kind, length)
    if own.kind == "dflash" and length == 1:  # such a block has no token to reveal
        chain["glancing"] = 0.0
    copy = type(own)(own.target, replace(own.config, **chain, copy=copies, **options))
    if copies:
        copy.head = PluginHead(copy.target, copy.config, copy.shape, None)
    tensors = own.tensors()
    copy.load_tensors({name: tensors[name] for name in copy.tensors()})
    return copy


def as_in_slot(drafter: Drafter, slot: DrafterSlot) -> Drafter:
    """`as_served` by that server, which keeps the window that it was started with."""
    own = exported_part(drafter)
    differs = own.kind == "eagle3" and max(own.shape.windows) != slot.window
    options = {"window": slot.window} if differs else {}
    return as_served(drafter, slot.draft_tokens, slot.copies, **options)


def check_swappable(drafter: Drafter) -> None:
    check_swappable_options(vars((exported_part(drafter) or drafter).config))


def check_swappable_options(options: Mapping[str, Any]) -> None:
    """Refuse a DSpark. vLLM runs that by a method of its own, in which the plugin swaps nothing."""
    if used := [name for name in _DSPARK if options.get(name)]:
        raise UserError(f"A server cannot swap in a dflash with the option {' or '.join(used)}.")


def export_for(drafter: Drafter, slot: DrafterSlot, folder: Path) -> None:
    """Export a drafter for the slot's engine. The result may still not fit."""
    check_swappable(drafter)
    export_drafter(drafter, folder, slot.format)
    # The server may hold a table of its own where this drafter borrows the target's.
    lacking = slot.tensors.keys() - DrafterSlot.of_export(folder, slot.draft_tokens).tensors.keys()
    if borrowed := lacking & {EMBEDDING, HEAD}:
        target, tensors = drafter.target, load_file(folder / WEIGHTS)
        for name in borrowed:
            table = target.embedding if name == EMBEDDING else target.head_weight
            tensors[name] = table.to("cpu")
        save_file({name: x.clone() for name, x in tensors.items()}, folder / WEIGHTS)
