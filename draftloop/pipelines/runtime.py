"""What will run a route's versions, which decides how they are trained, scored and stored."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from draftloop.backends.slot import DrafterSlot
from draftloop.config import TrainingConfig
from draftloop.drafters.base import Drafter, Origin
from draftloop.drafters.kinds import KINDS
from draftloop.drafters.parts.vocabulary import FixedVocabulary
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.config import EngineConfig
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.pipelines.evaluation import ChainScorer, Scorer
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.portable.fitting import (
    as_in_slot,
    check_swappable_options,
    export_for,
    slot_options,
)
from draftloop.registry.resolve import FALLBACK, usable_version
from draftloop.registry.slots import recorded_slot
from draftloop.registry.versions import Route
from draftloop.registry.weights import EXPORT
from draftloop.rollout.exports import why_misfit
from draftloop.train.trainer import AUTO

log = logging.getLogger(__name__)


class Runtime:
    """The native engine, which runs a drafter of any kind and shape."""

    vocabulary: FixedVocabulary | None = None

    def __init__(self, route: Route, target: Target) -> None:
        self.route, self.target = route, target

    def check(self) -> None:
        """Raise if a new version could not be compared with what serves the route."""

    def recipe(self, recipe: TrainingConfig) -> TrainingConfig:
        """The recipe for a new drafter."""
        return recipe

    def fits(self, version: int, route: Route) -> bool:
        return True

    def usable(self, version: int, route: Route) -> Drafter | None:
        """Load a version as it would run, or warn and return None if it would be refused."""
        return usable_version(version, self.target, route)

    def untrained(self) -> Drafter:
        """What drafts while there is no champion."""
        return KINDS[FALLBACK](self.target)

    def scorer(self, engine: EngineConfig, pause: Callable[[], None] = lambda: None) -> Scorer:
        return Scorer(self.target, engine, pause)

    def add_export(self, checkpoint: Path) -> dict[str, object]:
        """Add any export that belongs with a checkpoint, and return the version's tags for it."""
        return {}


class ServerRuntime(Runtime):
    """vLLM or SGLang, which runs a chain of one length, from a drafter of one shape."""

    def __init__(self, route: Route, target: Target, slot: DrafterSlot) -> None:
        super().__init__(route, target)
        self.slot, self.vocabulary = slot, FixedVocabulary(slot.vocab_size, slot.tokens)
        self._misfits: dict[tuple[str, int], str | None] = {}

    def check(self) -> None:
        champion = self.route.champion()
        if not self.slot.starter and not (champion and self.fits(champion, self.route)):
            raise UserError(
                f"The servers of {self.route} were started with a drafter of their own, and no "
                "champion fits them. So nothing could show that a new version is faster, and no "
                "rollback could bring that drafter back. Register it with `draftloop import "
                "FOLDER`, and promote it if it is not the champion then."
            )

    def recipe(self, recipe: TrainingConfig) -> TrainingConfig:
        method = self.slot.method
        if recipe.kind not in (method, AUTO, TrainingConfig.kind):
            log.warning("The servers draft with %s, so no %s is trained.", method, recipe.kind)
        known = {field.name for field in fields(KINDS[method].Config)}
        options = {name: value for name, value in recipe.options.items() if name in known}
        check_swappable_options(options)
        fixed = {name: _plain(x) for name, x in slot_options(self.slot, self.target).items()}
        return replace(recipe, kind=method, options=options | fixed)

    def fits(self, version: int, route: Route) -> bool:
        return self._misfit(version, route) is None

    def usable(self, version: int, route: Route) -> Drafter | None:
        if reason := self._misfit(version, route):
            log.warning("%s", reason)
            return None
        drafter = super().usable(version, route)
        return None if drafter is None else as_in_slot(drafter, self.slot)

    def untrained(self) -> Drafter:
        return _Blank(self.target)

    def scorer(self, engine: EngineConfig, pause: Callable[[], None] = lambda: None) -> Scorer:
        length, copies = self.slot.draft_tokens, self.slot.copies
        return ChainScorer(self.target, engine, pause, length=length, copies=copies)

    def add_export(self, checkpoint: Path) -> dict[str, object]:
        shutil.rmtree(folder := checkpoint / EXPORT, ignore_errors=True)
        export_for(load_drafter(checkpoint, self.target), self.slot, folder)
        if reason := self.slot.misfit(folder):
            raise UserError(f"The new version does not fit the servers of {self.route}: {reason}.")
        return {"export": self.slot.format, "budget": self.slot.draft_tokens}

    def _misfit(self, version: int, route: Route) -> str | None:
        if (place := (route.route, version)) not in self._misfits:
            self._misfits[place] = why_misfit(route, version, self.slot, self.target)
        return self._misfits[place]


class _Blank(Drafter):
    """The starter, none of whose drafts is accepted."""

    kind = "starter"

    def new_state(self, origin: Origin) -> None:
        return None

    def observe(self, states: Any, verified: Any) -> None:
        """It keeps nothing."""

    def propose_one(self, state: None, budget: Budget) -> Tree:
        return Tree()


def runtime_of(route: Route, target: Target) -> Runtime:
    slot = recorded_slot(route)
    return Runtime(route, target) if slot is None else ServerRuntime(route, target, slot)


def _plain(option: Any) -> Any:
    return asdict(option) if is_dataclass(option) and not isinstance(option, type) else option
