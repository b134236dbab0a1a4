"""The heads of the judge and the router: their checkpoints, and their versions in MLflow."""

import hashlib
import json
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save

from draftloop.engine.relaxed.learned import Head
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.registry.checkpoint import MANIFEST, WEIGHTS, check_finite
from draftloop.registry.versions import FORMAT, Route
from draftloop.storage.home import private_file, private_folder


class Manifest(BaseModel):
    draftloop_head_format: Literal[1]
    target_fit: str
    sha256: str  # of the weights file


class HeadVersions(Route):
    """A registered model beside a route's. It has no route's tags, so nothing takes it for one."""

    _holds = "Versions"

    def __init__(self, route: Route, rule: str) -> None:
        super().__init__(route.store, route.target, route.route)
        self.name, self._rule = f"{route.name}.{rule}", rule
        self._identity = {"format": FORMAT, "rule": rule}

    def __str__(self) -> str:
        return f"the {self._rule} of {super().__str__()}"

    def newest(self) -> int | None:
        return max(self.all_facts(), default=None)

    def load(self, version: int, source: Source) -> Head:
        with self.download(version) as folder:
            return load_head(folder, source, f"Version {version} of {self}")


def save_head(head: Head, source: Source, folder: Path) -> None:
    prompts = torch.tensor(sorted(head.prompts), dtype=torch.int64)
    weights = save({"weight": head.weight, "bias": torch.tensor([head.bias]), "prompts": prompts})
    digest = hashlib.sha256(weights).hexdigest()
    manifest = Manifest(draftloop_head_format=1, target_fit=source.fit, sha256=digest)
    private_folder(folder)
    private_file(folder / WEIGHTS).write_bytes(weights)
    private_file(folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n")


def load_head(folder: Path, source: Source, label: str) -> Head:
    """Load a head, or refuse it with the reason. `label` names it in a refusal."""
    try:
        manifest = Manifest.model_validate(json.loads((folder / MANIFEST).read_text()))
        weights = (folder / WEIGHTS).read_bytes()
        if hashlib.sha256(weights).hexdigest() != manifest.sha256:
            raise ValueError(f"{WEIGHTS} is truncated or altered")
        check_finite(tensors := load(weights))
        weight, prompts = tensors["weight"].float(), frozenset(tensors["prompts"].tolist())
        if manifest.target_fit != source.fit or weight.shape != (source.shape.hidden,):
            raise ValueError("it belongs to another target")
        return Head(weight, float(tensors["bias"]), prompts, manifest.sha256)
    except ValidationError:
        reason = f"its {MANIFEST} is damaged, or has a format that this release does not read"
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = str(error)
    raise UserError(f"{label} is refused: {reason.rstrip('.')}.")
