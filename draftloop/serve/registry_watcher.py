"""Keep a replica's drafters and known routes equal to the registry's."""

import logging
import random
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import OutOfMemoryError

from draftloop.cluster.threads import apart
from draftloop.config import DEFAULT_ROUTE, LearnConfig, ServeConfig
from draftloop.drafters.base import Drafter
from draftloop.drafters.training_free.routes import share_remembered
from draftloop.errors import UserError
from draftloop.models.memory import return_free_memory
from draftloop.models.target import Target
from draftloop.registry.resolve import FALLBACK, resolve_drafter
from draftloop.registry.standing import CHALLENGER, CHAMPION, PREVIOUS, Standing
from draftloop.registry.versions import Route, Unreachable, standings

log = logging.getLogger(__name__)

_POLLS = 5  # of `serve.poll_seconds`, between two looks at the registry


@dataclass(frozen=True)
class Lineup:
    """One route's drafters. With no champion, the route uses `default`'s, or else lookup."""

    champion: Drafter | None = None
    challenger: Drafter | None = None
    watching: bool = False
    previous: Drafter | None = None


class RegistryWatcher:
    """Loads and checks new versions off the request path, then changes one reference.

    A request picks its drafter once, so it ends on the version it began with, and an old version
    is freed with its last request.
    """

    def __init__(self, name: str, target: Target, route: Route, shares: LearnConfig) -> None:
        self._target, self._route, self._shares = target, route, shares
        self._parts, self._memories = re.split("([+@])", name), dict[str, Drafter]()
        self.follows = CHAMPION in self._parts
        self.base = self._resolve(FALLBACK, route)
        self.error: str | None = None  # why a drafter is not the one that the registry names
        self.on_swap: Callable[[int], None] = lambda count: None
        self._lineups: dict[str, Lineup] = {}
        self._loaded: dict[tuple[str, int], Drafter | str] = {}  # or why it was refused
        self._closed, self._polling = threading.Event(), threading.Lock()
        if self.follows:
            self.poll()

    def champion(self, route: str | None = None) -> Drafter | None:
        lineups = self._lineups
        for name in (route or self._route.route, DEFAULT_ROUTE):
            if name in lineups and (drafter := lineups[name].champion) is not None:
                return drafter
        return self.base

    def pick(self, route: str, trial: bool) -> tuple[Drafter | None, str]:
        """Pick a request's drafter and its trial arm. Only a captured request joins a trial."""
        lineup, draw = self._lineups.get(route, Lineup()), random.random() if trial else 1.0
        if lineup.challenger is not None and draw < self._shares.canary_share:
            return lineup.challenger, CHALLENGER
        if lineup.watching and 0 < 1 - draw <= self._shares.watch_share:
            fallback = self.base if route == DEFAULT_ROUTE else self.champion(DEFAULT_ROUTE)
            return lineup.previous or fallback, PREVIOUS
        return self.champion(route), CHAMPION

    def start(self, seconds: float) -> None:
        def run() -> None:
            for name in self._lineups:
                self._route.sibling(name).protect()
            while not self._closed.wait(seconds):
                self.poll()

        if self.follows:
            threading.Thread(target=run, name="watcher", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def poll(self) -> None:
        """Load what the registry names. No fault stops serving, and only a refusal is final."""
        with self._polling:
            self._poll()

    def _poll(self) -> None:
        errors: list[str] = []
        known = set(self._loaded)
        try:
            found = standings(self._route.store, self._route.target)
            before = {name: lineup.champion for name, lineup in self._lineups.items()}
            self._lineups = {name: self._line_up(name, x, errors) for name, x in found.items()}
            self.on_swap(
                sum(x.champion is not before.pop(n, None) for n, x in self._lineups.items())
            )
            wanted = {(name, version) for name, x in found.items() for version in x.serving}
            self._loaded = {key: value for key, value in self._loaded.items() if key in wanted}
        except Exception as fault:
            errors.append(f"The registry could not be read: {fault}")
        if known != set(self._loaded):
            return_free_memory()
        error = " ".join(errors) or None
        if error and error != self.error:
            log.warning("%s Serving goes on with the current drafter.", error)
        self.error = error

    def _line_up(self, route: str, standing: Standing, errors: list[str]) -> Lineup:
        def load(version: int | None) -> Drafter | None:
            loaded = None if version is None else self._load(route, version)
            if isinstance(loaded, str):
                errors.append(loaded)
                return None
            return loaded

        champion, watch = load(standing.champion), standing.watch
        if champion is None and standing.champion is not None:
            return Lineup(self._lineups.get(route, Lineup()).champion)
        if standing.pinned:
            return Lineup(champion)
        challenger = None if standing.challenger == standing.champion else load(standing.challenger)
        watching = watch is not None and watch.version == standing.champion
        return Lineup(
            champion, challenger, watching, load(watch.rival) if watch and watching else None
        )

    def _resolve(self, champion: str, route: Route) -> Drafter | None:
        name = "".join(champion if part == CHAMPION else part for part in self._parts)
        if name.startswith(f"{FALLBACK}@") and self._parts[0] == CHAMPION:
            name = FALLBACK  # there is no champion yet to be drafted for
        if (drafter := resolve_drafter(name, self._target, route)) is not None:
            share_remembered(drafter, self._memories)
        return drafter

    def memories(self) -> list[Drafter]:
        """One drafter per kind that remembers requests. Its memory outlives the versions."""
        return list(self._memories.values())

    def _load(self, route: str, version: int) -> Drafter | str:
        if (route, version) not in self._loaded:
            try:
                drafter = apart(self._resolve, str(version), self._route.sibling(route))
                assert drafter is not None
                self._loaded[route, version] = drafter
            except Unreachable as fault:
                return str(fault)
            except OutOfMemoryError:  # the next poll tries again
                return f"The device has no memory for version {version} of the route '{route}'."
            except UserError as refusal:
                self._loaded[route, version] = str(refusal)
        return self._loaded[route, version]

    def status(self, route: str | None = None) -> dict[str, Any]:
        """The drafters in use, for `/drafters`. With `route`, it reveals no other route."""
        drafter = self.champion(route)
        routes = {
            name: {"champion": _version(x.champion), "challenger": _version(x.challenger)}
            for name, x in self._lineups.items()
            if route in (None, name)
        }
        return {
            "route": route or self._route.route,
            "drafter": "none" if drafter is None else drafter.kind,
            "version": _version(drafter),
            "error": self.error and ("The log has the cause." if route else self.error),
            "routes": routes,
        }


def _version(drafter: Drafter | None) -> int | None:
    return None if drafter is None else drafter.version


class KnownRoutes:
    """The routes that settings name or that have drafters. No made-up one can crowd them out."""

    def __init__(
        self, serve: ServeConfig, drafter: str, route: Route, named: Iterable[str] = ()
    ) -> None:
        of_keys = (key.route for key in serve.keys if key.route)
        self._names = self._configured = {DEFAULT_ROUTE, route.route, *of_keys, *named}
        self._route, self._closed = route, threading.Event()
        keeps_text = serve.capture or serve.learn or drafter != "none"
        if keeps_text and not serve.keys:  # with keys, no header picks a route
            pause = _POLLS * serve.poll_seconds
            threading.Thread(target=self._follow, args=(pause,), name="routes", daemon=True).start()

    def __contains__(self, route: object) -> bool:
        return route in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def close(self) -> None:
        self._closed.set()

    def poll(self) -> None:
        found = standings(self._route.store, self._route.target)
        self._names = self._configured | {name for name, x in found.items() if x.serving}

    def _follow(self, pause: float) -> None:
        while not self._closed.is_set():
            with suppress(Exception):  # the last answer holds until the registry is back
                self.poll()
            self._closed.wait(pause)
