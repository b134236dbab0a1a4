"""Where a route's rollout stands: its aliases, and the trials that are under way."""

import json
from dataclasses import dataclass
from typing import Any, Self

CHAMPION, CHALLENGER, PINNED = "champion", "challenger", "pinned"  # aliases
PREVIOUS = "previous"  # the arm that a new champion is watched against
CANARY, WATCH, SLOT = "canary", "watch", "slot"  # tags of the registered model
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
    on_servers: bool = False  # vLLM or SGLang serves it, so a version takes whole servers

    @classmethod
    def of(cls, model: Any) -> Self:
        """Read the aliases and tags of MLflow's registered model."""
        held = {alias: int(version) for alias, version in model.aliases.items()}
        canary, watch = (
            Trial(**json.loads(text)) if (text := model.tags.get(TAG + name)) else None
            for name in (CANARY, WATCH)
        )
        aliases = held.get(CHAMPION), held.get(CHALLENGER), PINNED in held
        return cls(*aliases, canary, watch, bool(model.tags.get(TAG + SLOT)))

    @property
    def trial_since(self) -> float:
        """When the canary began, or else the watch. With neither, it is infinite."""
        return trial.since if (trial := self.canary or self.watch) else float("inf")

    @property
    def serving(self) -> set[int]:
        versions = self.champion, self.challenger, self.watch.rival if self.watch else None
        return {version for version in versions if version is not None}
