"""The capture settings that a model's traffic is kept under, stored beside that traffic.

Any process may delete old traffic, and most have default settings. With this record, they keep to
the settings of the server that captured it.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from draftloop.config import CaptureConfig
from draftloop.errors import UserError
from draftloop.storage.atomic import replacing
from draftloop.storage.home import make_folder

FORMAT = 1


@dataclass(frozen=True)
class Policy:
    retention_days: float  # for the files whose names state none
    traces_gib: float
    lessons_gib: float
    routes: tuple[str, ...] = ("default",)  # the known routes, which no other can crowd out
    guessed_at: float | None = None  # set if these are only the defaults of a command

    @classmethod
    def of(cls, settings: CaptureConfig, routes: Iterable[str] = ()) -> Self:
        known = tuple(sorted({"default", *routes}))
        return cls(settings.retention_days, settings.traces_gib, settings.lessons_gib, known)


def read_policy(root: Path, model: str) -> Policy | None:
    """A model's recorded policy, or None if it is missing or damaged."""
    path = root / "traffic" / f"{model}.policy.json"
    try:
        fields = json.loads(path.read_text())
        if (found := fields.pop("draftloop_format")) != FORMAT:
            raise UserError(f"{path}: policy format {found}, but this release reads {FORMAT}.")
        return Policy(**fields | {"routes": tuple(fields["routes"])})
    except (FileNotFoundError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        return None


def write_policy(root: Path, model: str, policy: Policy) -> None:
    with replacing(make_folder(root, "traffic") / f"{model}.policy.json") as scratch:
        scratch.write_text(json.dumps({"draftloop_format": FORMAT} | asdict(policy)))
