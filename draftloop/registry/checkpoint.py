"""A drafter in a folder: `config.json` and `model.safetensors`. Nothing is ever unpickled."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from draftloop.drafters.base import Drafter
from draftloop.drafters.kinds import kind_named
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.storage.home import private_file, private_folder

FORMAT = 2
# The kinds of format 1, and the options that format 2 adds to each. A checkpoint that has none of
# those switched on is saved as format 1, which older replicas read.
_IMPORTED = "rope", "own_embedding", "rooted_window"
_ADDED_OPTIONS: dict[str, tuple[str, ...]] = {
    "eagle3": (*_IMPORTED, "window", "warm_start"),
    "dflash": (*_IMPORTED, "path_width", "causal", "from_anchor", "glancing"),
    "medusa": ("adapter", "attention_layers", "ngram"),
    "hydra": ("short_range",),
    "kangaroo": ("deeper_exits", "fixed_exit"),
    "lm": ("rope",),
    **dict.fromkeys(("lookup", "suffix", "recycle", "lookahead"), ()),
}
MANIFEST, WEIGHTS = "config.json", "model.safetensors"


class Manifest(BaseModel):
    draftloop_format: int
    kind: str
    options: dict[str, Any]
    target: str
    target_fingerprint: str  # the weights that it learned from
    target_fit: str | None = None  # the tokenizer and shape that it needs. Early ones lack this
    sha256: str  # of the weights file


def target_facts(source: Source) -> dict[str, str]:
    """What a checkpoint and a version record of their target."""
    return {"target_fingerprint": source.fingerprint, "target_fit": source.fit}


def fits(facts: Mapping[str, Any], source: Source) -> bool:
    """Whether a drafter with these `target_facts` can draft for a target."""
    if fit := facts.get("target_fit"):
        return fit == source.fit
    return learned_from(facts, source)  # nothing else shows that the tokenizer is the same


def learned_from(facts: Mapping[str, Any], source: Source) -> bool:
    return facts.get("target_fingerprint", source.fingerprint) == source.fingerprint


def storable(tensors: dict[str, Tensor], exact: bool) -> dict[str, Tensor]:
    """CPU copies in bfloat16, which the kernels run, or in float32 if `exact` needs that."""
    floats = [x for x in tensors.values() if x.is_floating_point()]
    fit = not exact or all(torch.equal(x.bfloat16().to(x), x) for x in floats)
    dtype = torch.bfloat16 if fit else torch.float32
    return {
        name: x.detach()
        .to("cpu", dtype if x.is_floating_point() else x.dtype, copy=True)
        .contiguous()
        for name, x in tensors.items()
    }


def check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"its tensor {name} holds NaN or infinity")


def _in_format_1(kind: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """A kind's options as format 1 spells them, or None if it cannot hold them."""
    if "+" in kind:
        pairs = zip(kind.split("+"), options.items(), strict=True)
        parts = {name: _in_format_1(part, own) for part, (name, own) in pairs}
        return None if None in parts.values() else parts
    if (added := _ADDED_OPTIONS.get(kind)) is None or any(options[name] for name in added):
        return None
    older = {name: value for name, value in options.items() if name not in added}
    if kind == "eagle3":
        older["feature_loss"] = older["feature_loss"] or 0.0  # an import leaves it open
        return older if older.pop("branch_weight") == 1 else None
    if kind == "dflash":
        del older["unroll"], older["export_weight"]  # they need a path, or more passes
        corrected = older.pop("correction") != "slot" and older["correction_rank"]
        return older if older.pop("passes") == 1 and not corrected else None
    return older


def save_drafter(drafter: Drafter, folder: Path, exact: bool = False) -> None:
    weights, source = save(storable(drafter.tensors(), exact)), drafter.target.source
    older = _in_format_1(drafter.kind, options := asdict(drafter.config))
    manifest = Manifest(
        draftloop_format=FORMAT if older is None else 1,
        kind=drafter.kind,
        options=options if older is None else older,
        target=source.name,
        **target_facts(source),
        sha256=hashlib.sha256(weights).hexdigest(),
    )
    private_folder(folder)
    private_file(folder / WEIGHTS).write_bytes(weights)
    private_file(folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n")


def load_drafter(folder: Path, target: Target, label: str | None = None) -> Drafter:
    """Load an unpacked drafter, or refuse it with the reason. `label` names it in a refusal."""
    try:
        return _load(folder, target)
    except OSError as error:
        reason = f"cannot read {Path(error.filename).name}: {error.strerror}"
    except (ValidationError, json.JSONDecodeError, UnicodeDecodeError):
        reason = (
            f"its {MANIFEST} is damaged, or was not written by draftloop (see draftloop import)"
        )
    except (ValueError, RuntimeError, KeyError, SafetensorError) as error:
        reason = str(error)
    raise UserError(f"{label or folder} is refused: {reason.rstrip('.')}.")


def _load(folder: Path, target: Target) -> Drafter:
    fields = json.loads((folder / MANIFEST).read_text())
    found = fields.get("draftloop_format", FORMAT) if isinstance(fields, dict) else FORMAT
    if found not in range(1, FORMAT + 1):
        raise ValueError(f"it has format {found}, and this release reads formats 1 to {FORMAT}")
    manifest = Manifest.model_validate(fields)
    if not fits(fields, target.source):
        traits = "tokenizer or shape" if manifest.target_fit else "weights or tokenizer"
        raise ValueError(
            f"it belongs to another target: it was trained for {manifest.target}, whose {traits} "
            f"then differed from those that {target.source.name} has now"
        )
    if (kind := kind_named(manifest.kind)) is None:
        raise ValueError(f"its kind '{manifest.kind}' is unknown to this release")
    weights = (folder / WEIGHTS).read_bytes()
    if hashlib.sha256(weights).hexdigest() != manifest.sha256:
        raise ValueError(f"{WEIGHTS} is truncated or altered: its checksum does not match")
    check_finite(tensors := load(weights))
    drafter = kind(target, kind.Config.checked(manifest.options, "options."))
    drafter.load_tensors(tensors)
    stored = json.dumps([manifest.kind, manifest.options, manifest.sha256], sort_keys=True)
    drafter.digest = hashlib.sha256(stored.encode()).hexdigest()
    return drafter
