"""The starter: a blank drafter, with which a server can start before any version exists.

A server's drafter keeps its shape until a restart. The starter gives it that shape.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftloop.backends.slot import (
    CONFIG,
    COPYING_METHOD,
    METHODS,
    PLUGIN_FORMAT,
    STARTER,
    DrafterSlot,
)
from draftloop.config import Config, TrainingConfig
from draftloop.drafters.base import Drafter
from draftloop.drafters.parts.heads import CopyOptions
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.registry.portable import Exported, export_drafter, vllm_arguments
from draftloop.registry.portable.fitting import BARE, can_copy, check_swappable
from draftloop.registry.portable.layout import Format
from draftloop.registry.resolve import open_target, usable_version
from draftloop.registry.versions import Route
from draftloop.storage.scratch import scratch_folder
from draftloop.train.trainer import drafter_kind

_BLANK = "The starter speeds nothing up. It is replaced in place once a version has been trained."
_FIXED_VOCABULARY = (
    "SGLang keeps the draft vocabulary that it starts with, and the starter's is the lowest token "
    "ids. The export of a distilled version has one that suits your prompts better."
)


def export_starter(config: Config, folder: Path, format_name: Format) -> Exported:
    """Write a starter in the recipe's shape."""
    drafter = _of_recipe(config.training, open_target(config)[0], format_name == PLUGIN_FORMAT)
    exported = _write(drafter, folder, format_name)
    notes = [_BLANK, _FIXED_VOCABULARY] if format_name == "sglang" else [_BLANK]
    return replace(exported, notes=notes + exported.notes)


def starting_arguments(config: Config, folder: Path, copying: bool = False) -> list[str]:
    """Write a starter that the champion fits, and return the arguments that give it to vLLM.

    With `copying` they name the plugin's method, if the champion or else the recipe copies.
    """
    target, route = open_target(config)
    version = route.champion()
    drafter = None if version is None else usable_version(version, target, route)
    if drafter is None or drafter.kind not in METHODS:
        copy = recipe_copies(config.training) and not _serves_a_plain_version(route)
        drafter = _of_recipe(config.training, target, copy)
    copying = copying and can_copy(drafter)
    exported = _write(drafter, folder, PLUGIN_FORMAT if copying else "vllm")
    method = COPYING_METHOD if copying else exported.kind
    return vllm_arguments(target.source, method, exported.folder, exported.draft_tokens)


def _serves_a_plain_version(route: Route) -> bool:
    """Whether the challenger or the inherited champion was made for a vLLM that does not copy."""
    served = [(route, route.standing().challenger)]
    if route.champion() is None:
        served += [(owner, owner.champion()) for owner in route.with_fallback()[1:]]
    facts = (owner.facts(version) for owner, version in served if version)
    return any((x.get("kind"), x.get("export")) == ("eagle3", "vllm") for x in facts)


def starter_slot(recipe: TrainingConfig, target: Target, format_name: Format) -> DrafterSlot:
    """The slot that a server would have if it were started with the recipe's starter."""
    with scratch_folder() as scratch:
        drafter = _of_recipe(recipe, target, format_name == PLUGIN_FORMAT)
        exported = _write(drafter, scratch / "starter", format_name)
        slot = DrafterSlot.of_export(Path(exported.folder), exported.draft_tokens)
    return replace(slot, engine="sglang" if format_name == "sglang" else "vllm")


def recipe_copies(recipe: TrainingConfig) -> bool:
    """Whether the recipe's drafter has a copy head that the plugin can run."""
    kind, options = drafter_kind(recipe)
    held = kind.export is not None and PLUGIN_FORMAT in kind.export.formats
    return held and isinstance(options, CopyOptions) and options.copy


def _of_recipe(recipe: TrainingConfig, target: Target, copy: bool) -> Drafter:
    kind, options = drafter_kind(recipe)
    if kind.kind not in METHODS:
        raise UserError(
            f"A server can swap only {' and '.join(METHODS)} in place, and not {kind.kind}. "
            "Pass one of those as --drafter."
        )
    options = replace(kind.settled(target, replace(options, **BARE[kind.kind])), copy=copy)
    drafter: Any = kind(target, options)
    with torch.no_grad():
        drafter.head.set_vocabulary(torch.from_numpy(drafter.vocabulary))
    return drafter


def _write(drafter: Drafter, folder: Path, format_name: Format) -> Exported:
    """Export a drafter without what it has learned. Its head stays, since vLLM may share that."""
    if format_name == "sglang" and drafter.kind != "eagle3":
        raise UserError(
            f"SGLang can swap only eagle3 in place, and not {drafter.kind}. Pass --drafter eagle3."
        )
    check_swappable(drafter)
    for weight in drafter.parameters():
        if weight.requires_grad:
            weight.data.zero_()
    exported = export_drafter(drafter, folder, format_name)
    path = Path(exported.folder) / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | {STARTER: True}, indent=2) + "\n")
    return exported
