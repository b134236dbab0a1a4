"""Which weights a server should be sent, given its assigned version and what fits its slot."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from draftloop.backends.slot import DrafterSlot
from draftloop.registry.standing import Standing
from draftloop.registry.versions import Route
from draftloop.rollout.assignment import canary
from draftloop.rollout.exports import Exports, Misfit, blank_export
from draftloop.rollout.server import Label


class _Origin(NamedTuple):
    stored_as: str
    parent: tuple[str, int]  # its route and version, which is 0 if there is none


class Chooser:
    def __init__(self, route: Route, exports: Exports) -> None:
        self._route, self._exports = route, exports
        self._routes = {owner.route: owner for owner in route.with_fallback()}
        self._standing = Standing()
        self._inherited: list[tuple[str, int]] = []  # the champion of `default`, on another route
        self._origins: dict[tuple[str, int], _Origin] = {}

    def read(self) -> Standing:
        """Read the registry, and drop the exports that are no longer needed."""
        own, *others = self._routes.values()
        standing = own.standing()
        inherited = [(other.route, version) for other in others if (version := other.champion())]
        self._exports.keep_only([*((own.route, x) for x in standing.serving), *inherited])
        self._standing, self._inherited = standing, inherited
        return standing

    def choose(self, version: int | None, slot: DrafterSlot) -> tuple[Label | None, Misfit | None]:
        """The best that fits, or None to leave the server as it is. And why a version did not."""
        misfit = None
        for label in self._in_order(version, slot):
            try:
                if label.route and label.version and label != Label.of(slot):
                    self._exports.of(self._routes[label.route], label.version, slot)
                return label, misfit
            except Misfit as error:
                misfit = misfit or (error if label.route == self._route.route else None)
        return None, misfit

    def export(self, label: Label, slot: DrafterSlot) -> AbstractContextManager[Path]:
        if label.route and label.version:
            return nullcontext(self._exports.of(self._routes[label.route], label.version, slot))
        return blank_export(slot)

    def related(self, one: Label | None, other: Label) -> bool:
        """Whether one was trained from the other, so that each can use the other's cached KV."""
        places = [(x.route, x.version) for x in (one, other) if x and x.route and x.version]
        known = [place for place in places if place[0] in self._routes]
        return any(self._origin(*place).parent in known for place in known)

    def _in_order(self, version: int | None, slot: DrafterSlot) -> Iterator[Label]:
        champion, held = self._standing.champion, Label.of(slot)
        # No swap can bring back the user's own drafter, so only a champion may replace it.
        users_own = held is None and not slot.starter
        for own in dict.fromkeys([champion] if users_own else [version, champion]):
            if own is not None:
                yield self._label(own, self._route.route, own)
        if users_own:
            return
        # An earlier champion beats a blank drafter, but a canary needs the rival that it was given.
        may_stay = champion is not None and not canary(self._standing)
        if may_stay and held and held.assigned in self._route.champions():
            return
        for place in self._inherited:
            yield self._label(champion, *place)
        yield Label(champion)

    def _label(self, assigned: int | None, route: str, version: int) -> Label:
        return Label(assigned, route, version, self._origin(route, version).stored_as)

    def _origin(self, route: str, version: int) -> _Origin:
        if (route, version) not in self._origins:
            facts = self._routes[route].facts(version)
            parent = facts.get("parent_route", route), int(facts.get("parent", 0))
            self._origins[route, version] = _Origin(facts.get("logged_model", "")[-12:], parent)
        return self._origins[route, version]
