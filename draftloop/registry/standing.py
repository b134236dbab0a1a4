"""Where a route's rollout stands: its aliases, and the trials that are under way."""

import json
from dataclasses import dataclass
from typing import Any, Self

CHAMPION, CHALLENGER, PINNED = "champion", "challenger", "pinned"  # aliases
PREVIOUS = "previous"  # the arm that a new champion is watched against
CANARY, WATCH = "canary", "watch"  # tags of the registered model
TAG = "draftloop."


@dataclass(frozen=True)
class Trial:
    """A comparison of a version with its rival on live traffic."""

    version: int
    rival: int | None  # None: what the route gets while it has no champion
    since: float


@dataclass(frozen=True)
class Standing:
    champion: int | None = None
    challenger: int | None = None
    pinned: bool = False
    canary: Trial | None = None
    watch: Trial | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        """Read the aliases and tags of MLflow's registered model."""
        held = {alias: int(version) for alias, version in model.aliases.items()}
        canary, watch = (
            Trial(**json.loads(text)) if (text := model.tags.get(TAG + name)) else None
            for name in (CANARY, WATCH)
        )
        return cls(held.get(CHAMPION), held.get(CHALLENGER), PINNED in held, canary, watch)

    @property
    def serving(self) -> set[int]:
        versions = self.champion, self.challenger, self.watch.rival if self.watch else None
        return {version for version in versions if version is not None}
