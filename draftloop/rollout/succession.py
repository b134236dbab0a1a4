"""After a `forget`, replace what learned from the forgotten text with a version that did not.

A tainted champion keeps serving until a retrain has run. That retrain neither starts from it nor
has to beat it, and its successor has no canary: a version that knows less may well be slower.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from draftloop.data.traffic import forgotten
from draftloop.registry.standing import CHALLENGER
from draftloop.registry.versions import Route
from draftloop.rollout.controller import GATED
from draftloop.rollout.promotion import set_stage
from draftloop.rollout.taint import is_tainted

SUCCESSOR = "successor"  # a version's `stage` from its registration until it replaces the tainted
_FOUND_WORSE = ("rejected", "dropped", "rolled back", "set aside")


class Place(NamedTuple):
    """A version of some route."""

    route: Route
    version: int

    def __str__(self) -> str:
        return f"{self.route.route}/{self.version}"

    @property
    def tainted(self) -> bool:
        return is_tainted(self.route, self.version, self.route.facts(self.version))


def champions(route: Route) -> Iterator[Place]:
    """What could serve the route, in order: its own champion, then that of `default`."""
    for owner in route.with_fallback():
        if version := owner.champion():
            yield Place(owner, version)


def clean_versions(route: Route, once_champions: bool = False) -> Iterator[Place]:
    """The versions that are not tainted: the route's own, newest first, then those of `default`.

    One that never was champion counts only if neither the gate nor a trial found it worse.
    """
    for owner in route.with_fallback():
        promoted = set(owner.champions())
        for version, facts in sorted(owner.all_facts().items(), reverse=True):
            verdict = facts.get("stage") or facts.get("decision", "")
            worthy = version in promoted or not (once_champions or verdict.startswith(_FOUND_WORSE))
            if worthy and not is_tainted(owner, version, facts):
                yield Place(owner, version)


def tried_until(route: Route) -> float:
    """Up to when the last retrain learned. One that was then dropped as tainted is redone."""
    facts = route.all_facts()
    for version in sorted(facts, key=lambda v: -float(facts[v].get("data_until", 0))):
        if not (facts[version].get("stage") == "dropped" and Place(route, version).tainted):
            return float(facts[version].get("data_until", 0))
    return 0.0


def needs_successor(route: Route) -> bool:
    """Whether a tainted version serves the route, and no clean retrain has tried to replace it."""
    served = next(champions(route), None) if forgotten(route.store.root) else None
    if served is None or not served.tainted:
        return False
    tries = [(v, x) for v, x in route.all_facts().items() if x.get("replaces") == str(served)]
    return all(is_tainted(route, *attempt) for attempt in tries)


def advance(route: Route, approval: bool) -> None:
    """Drop a tainted challenger, and put a successor in its place. A pin holds both back."""
    if not route.store.exists:
        return
    with route.store.writing():
        standing, facts = route.standing(), route.all_facts()
        if standing.pinned or not facts:
            return
        newest = max(facts)
        on_its_way = facts[newest].get("stage") in (GATED, SUCCESSOR)
        for version in facts.keys() & {standing.challenger, newest if on_its_way else None}:
            if version != standing.champion and is_tainted(route, version, facts[version]):
                set_stage(route, version, "dropped", "it learned from text that was forgotten")
                if version == standing.challenger:
                    route.set_alias(CHALLENGER, None)
                return
        if "replaces" in facts[newest]:
            _succeed(route, newest, facts[newest], approval)


def _succeed(route: Route, version: int, facts: Mapping[str, str], approval: bool) -> None:
    """Promote, hold or drop a successor. A move's last write stops it being made again."""
    served, stage = next(champions(route), None), facts.get("stage")
    unchanged = served is not None and str(served) == facts["replaces"]
    reason = f"version {facts['replaces']} learned from text that was forgotten"
    if stage == SUCCESSOR and approval and unchanged:
        set_stage(route, version, "awaiting approval", reason)
    elif stage == SUCCESSOR and (unchanged or route.champion() == version):
        if unchanged:
            route.depose(version)
        set_stage(route, version, "promoted", reason)
    elif stage == SUCCESSOR:
        set_stage(route, version, "dropped", "the champion that it was to replace has changed")
    elif unchanged and not approval and "fallback" in facts and "fell_back" not in facts:
        # It was no better than the last clean champion, so that one returns.
        fallback = Place(route, int(facts["fallback"]))
        if stage in ("rejected", "waiting") and route.facts(fallback.version):
            if not fallback.tainted:
                route.depose(fallback.version)
                route.record(fallback.version, "promoted", reason)
            route.note(version, {"fell_back": True})
