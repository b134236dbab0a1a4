"""Keep a replica's drafter equal to the registry's champion."""

import logging
import threading
from typing import Any

from draftloop.drafters.base import Drafter
from draftloop.errors import UserError
from draftloop.models.target import Target
from draftloop.registry.resolve import FALLBACK, resolve_drafter
from draftloop.registry.versions import CHAMPION, Route, Unreachable

log = logging.getLogger(__name__)


class Follower:
    """Loads and checks a new version off the request path, then changes one reference.

    A request reads `drafter` once, so it ends on the version it began with, and an old version
    is freed with its last request.
    """

    def __init__(self, name: str, target: Target, route: Route) -> None:
        self._target, self._route = target, route
        self.follows = name == CHAMPION
        self.drafter: Drafter | None = resolve_drafter(
            FALLBACK if self.follows else name, target, route
        )
        self.error: str | None = None  # why the drafter is not the champion
        self._wanted: int | None = None  # the last champion that was loaded or refused
        self._refusal: str | None = None
        self._closed = threading.Event()
        if self.follows:
            self.poll()

    def start(self, seconds: float) -> None:
        def run() -> None:
            while not self._closed.wait(seconds):
                self.poll()

        if self.follows:
            threading.Thread(target=run, name="follower", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def poll(self) -> None:
        """Whatever goes wrong, serving goes on. Only a refusal is final: the rest is retried."""
        try:
            champion = self._route.champion()
            if champion != self._wanted:
                self._refusal = self._load(champion)
                self._wanted = champion
            error = self._refusal
        except Exception as fault:
            error = f"The registry could not be read: {fault}"
        if error and error != self.error:
            log.warning("%s Serving goes on with the current drafter.", error)
        self.error = error

    def _load(self, version: int | None) -> str | None:
        if self.drafter is not None and self.drafter.version == version:
            return None
        try:
            self.drafter = resolve_drafter(str(version or FALLBACK), self._target, self._route)
        except Unreachable:
            raise
        except UserError as refusal:
            return str(refusal)
        return None

    def status(self) -> dict[str, Any]:
        drafter = self.drafter
        return {
            "route": self._route.route,
            "drafter": "none" if drafter is None else drafter.kind,
            "version": None if drafter is None else drafter.version,
            "error": self.error,
        }
