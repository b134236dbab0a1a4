"""What a drafter remembers between requests, kept apart by route."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from draftloop.drafters.base import MOST_ROUTES, Drafter

T = TypeVar("T")


class ByRoute(Generic[T]):
    """One value for each known route, and for up to `MOST_ROUTES` others.

    Of those others, the one that was written to longest ago is dropped first.
    """

    def __init__(self, new: Callable[[], T]) -> None:
        self._new, self._empty = new, new()
        self.routes: dict[str, T] = {}
        self._unknown: OrderedDict[str, None] = OrderedDict()

    def read(self, route: str) -> T:
        return self.routes.get(route, self._empty)

    def write(self, route: str, known: bool = False) -> T:
        if route not in self.routes:
            self.routes[route] = self._new()
        self._unknown.pop(route, None)
        if not known and route != "default":
            self._unknown[route] = None
        if len(self._unknown) > MOST_ROUTES:
            del self.routes[self._unknown.popitem(last=False)[0]]
        return self.routes[route]


def share_remembered(drafter: Drafter, keepers: dict[str, Drafter]) -> None:
    """Give the drafter what the first of its kind remembers, so that a swap loses none of it."""
    parts: Any = drafter.modules()
    for part in parts:
        if hasattr(part, "remembered"):
            part.remembered = keepers.setdefault(part.kind, part).remembered
