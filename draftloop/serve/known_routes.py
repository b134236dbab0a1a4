"""The routes that no client can have made up: those that settings name, and those with drafters."""

import threading
from collections.abc import Iterator
from contextlib import suppress

from draftloop.config import ServeConfig
from draftloop.registry.versions import Route, standings

_POLLS = 5  # of `serve.poll_seconds`, between two looks at the registry


class KnownRoutes:
    """A set of route names, which follows the registry. No other route can crowd these out."""

    def __init__(self, serve: ServeConfig, drafter: str, route: Route) -> None:
        of_keys = (key.route for key in serve.keys if key.route)
        self._names = self._configured = {"default", route.route, *of_keys}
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
