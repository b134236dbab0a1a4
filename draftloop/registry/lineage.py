"""Which traces a version has learned from: a record of its own, and a link to its parent's.

The records lie under `lineage/` in the home or the bucket, and a version's `lineage` tag names its
record. So they outlive pruned versions and collected MLflow runs, and `forget` can use them while
the registry is down. They hold no text.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from draftloop import storage
from draftloop.errors import UserError
from draftloop.registry.versions import Route
from draftloop.storage.home import make_folder

FORMAT = 2
_FORMAT_1 = "sources.json"  # in the version's run, with every ancestor's ids too


class TraceMark(NamedTuple):
    """Enough of a trace to tell whether a `forget` means it, after retention has deleted it."""

    created: float
    senders: list[str]  # the `sender_mark` of each of its identifiers


@dataclass(frozen=True)
class Lineage:
    route: str  # the registered model's name
    until: float  # when its newest request arrived
    parent: str | None = None  # the key of a record
    traces: dict[str, TraceMark] = field(default_factory=dict)  # by id
    lost: bool = False  # nobody can tell what it learned from


def sender_mark(key: str, user_key: str) -> str:
    """Stands for a user in one record. It is salted and short, so that it identifies nobody."""
    return hashlib.sha256(f"{key} {user_key}".encode()).hexdigest()[:8]


def lineage_key(route: Route, version: int, facts: Mapping[str, str]) -> str | None:
    """The name of a version's record. None for a version that did not learn from traffic."""
    if "data_until" not in facts:
        return None
    return facts.get("lineage") or f"{route.name}-{version}-{facts['data_until']}"


class Lineages:
    """The records of every model and route, and which of them lead to forgotten text."""

    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / "lineage"

    def lock(self) -> AbstractContextManager[object]:
        return storage.locked(make_folder(self.root, "lineage") / "lock")

    def keys(self) -> list[str]:
        return [path.name.removesuffix(".json") for path in storage.listing(self.folder, "*.json")]

    def has(self, key: str) -> bool:
        return storage.exists(self.folder / f"{key}.json")

    def read(self, key: str) -> Lineage | None:
        """The record under `key`, or None if it is missing or damaged."""
        path = self.folder / f"{key}.json"
        try:
            fields = json.loads(path.read_text())
            if (found := fields.pop("draftloop_format")) != FORMAT:
                raise UserError(f"{path}: lineage format {found}, but this release reads {FORMAT}.")
            traces = {name: TraceMark(*source) for name, source in fields["traces"].items()}
            return Lineage(**fields | {"traces": traces})
        except (FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            return None

    def write(self, key: str, lineage: Lineage) -> None:
        path = make_folder(self.root, "lineage") / f"{key}.json"
        storage.write_text(path, json.dumps({"draftloop_format": FORMAT} | asdict(lineage)))

    def taint(self, key: str) -> None:
        storage.write_text(self.folder / f"{key}.tainted", "")

    def tainted(self, key: str) -> bool:
        """Whether that version, or one of its ancestors, learned from text that was forgotten."""
        return storage.exists(self.folder / f"{key}.tainted")


def recovered(route: Route, version: int, facts: Mapping[str, str]) -> Lineage:
    """The record of a version that has none: from format 1, or else one that says it is lost."""
    until = float(facts["data_until"])
    try:
        ids = json.loads(route.run_file(version, _FORMAT_1) or "")["traces"]
    except (json.JSONDecodeError, KeyError, TypeError):
        return Lineage(route.name, until, lost=True)
    return Lineage(route.name, until, traces=dict.fromkeys(ids, TraceMark(until, [])))
