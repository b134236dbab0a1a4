"""Registries for tests, and the ways in which a checkpoint can be damaged."""

import hashlib
import json
import shutil

from safetensors.torch import load_file, save

from draftloop.config import Config
from draftloop.registry.runs import open_run
from draftloop.registry.store import Store


class EmptyStore:
    """MLflow takes seconds to create its tables, so that is done once and copied."""

    def __init__(self, home):
        Store(Config(home=home).locations).client.search_experiments()
        self._database = home / "mlflow.db"

    def copy_to(self, home):
        home.mkdir()
        shutil.copy(self._database, home)
        return home


def register(route, folder, **facts):
    marker = route.store.home / "marker"
    with open_run(route, "test", {}, marker) as run:
        marker.unlink()
        return route.register(folder, run.id, {"kind": "eagle3", **facts})


def edit_manifest(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _rewrite(folder, change):
    """Alter the tensors and keep the checksum true, so that a later check has to catch it."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    weights = save(tensors)
    (folder / "model.safetensors").write_bytes(weights)
    edit_manifest(folder, sha256=hashlib.sha256(weights).hexdigest())


def _truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


# By the words that the refusal must contain.
DAMAGE = {
    "truncated": _truncate,
    "NaN": lambda f: _rewrite(f, lambda tensors: tensors["fc.weight"][0].fill_(float("nan"))),
    "another target": lambda f: edit_manifest(f, target_fit="0" * 32),
    "norm.weight": lambda f: _rewrite(f, lambda tensors: tensors.pop("norm.weight")),
    "d2t": lambda f: _rewrite(f, lambda tensors: tensors["d2t"].add_(1000)),
    "format 99": lambda f: edit_manifest(f, draftloop_format=99),
    "unknown": lambda f: edit_manifest(f, kind="oracle"),
    "config.json is damaged": lambda f: (f / "config.json").write_text("{"),
    "cannot read model.safetensors": lambda f: (f / "model.safetensors").unlink(),
}


def damaged(checkpoint, parent, fault):
    folder = shutil.copytree(checkpoint, parent / f"damaged-{list(DAMAGE).index(fault)}")
    DAMAGE[fault](folder)
    return folder
