"""Promote a version that won its canary, and the `promote` and `rollback` commands."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from draftloop import storage
from draftloop.backends.upstream import Unreachable
from draftloop.config import Config
from draftloop.errors import UserError
from draftloop.registry.slots import recorded_slot
from draftloop.registry.standing import PINNED, WATCH, Trial
from draftloop.registry.versions import Route, Version, only_route
from draftloop.rollout.exports import Misfit, why_misfit
from draftloop.rollout.fleet import Fleet

log = logging.getLogger(__name__)


def set_stage(route: Route, version: int, stage: str, reason: str) -> None:
    """Record a version's new stage in the route's history, and last in the version's tags."""
    route.record(version, stage, reason)
    route.note(version, {"rollout": f"{stage}: {reason}", "stage": stage})
    log.info("Version %d of %s: %s: %s.", version, route, stage, reason)


def promote_challenger(route: Route, version: int, champion: int | None, reason: str) -> None:
    """Promote a version that won its canary, and watch it against the champion it replaces."""
    set_stage(route, version, "promoted", reason)
    route.set_trial(WATCH, Trial(version, champion, time.time()))
    route.promote(version)


def promote(config: Config, version: int, pin: bool) -> Version:
    """The `promote` command."""
    with _moving(config) as route:
        _check(version, route, config)
        route.protect()
        with route.store.writing():
            route.promote(version)
            route.set_alias(PINNED, version if pin else None)
            reason = f"an operator {'pinned' if pin else 'chose'} it"
            route.record(version, "promoted", reason, again=True)
    return _entry(route, version)


def rollback(config: Config) -> Version | None:
    """The `rollback` command. None means that the route's servers return to a blank drafter."""
    with _moving(config) as route:
        try:
            _check_previous(route, config)
        except UserError as error:
            slot = recorded_slot(route)
            no_way_back = isinstance(error, Misfit) or len(route.champions()) == 1
            if not (no_way_back and slot and slot.starter and route.champion()):
                raise
            _return_to_starter(route)
            return None
        route.protect()
        with route.store.writing():
            deposed, version = route.champion(), route.rollback()
            if route.standing().pinned:
                route.set_alias(PINNED, version)
            if deposed:
                reason = f"an operator returned to version {version}"
                route.record(deposed, "rolled back", reason, again=True)
    return _entry(route, version)


def _return_to_starter(route: Route) -> None:
    with route.store.writing():
        if deposed := route.champion():
            set_stage(route, deposed, "rolled back", "an operator returned to the starter")
            route.set_alias(PINNED, None)
            route.depose(None)


@contextmanager
def _moving(config: Config) -> Iterator[Route]:
    """Yields the route whose champion is to change. Any upstreams then get the new one."""
    storage.check(config.storage)
    route = only_route(config.locations, config.target, config.route)
    if not config.backend.upstreams:
        yield route
        return
    with Fleet.of_upstreams(replace(config, target=route.target)) as fleet:
        fleet.check(excused=(Unreachable,))
        yield route
        fleet.sync(lambda standing: [standing.champion] * len(fleet.servers))
        if fleet.error:
            raise UserError(
                f"The registry has changed, but not every server has followed. {fleet.error} "
                "To try again, promote the champion with --upstream."
            )


def _check_previous(route: Route, config: Config) -> None:
    previous = route.previous_champion()
    try:
        _check(previous, route, config)
    except UserError as error:
        kind = Misfit if isinstance(error, Misfit) else UserError
        raise kind(f"{error} To go further back, promote an earlier version.") from error


def _check(version: int, route: Route, config: Config) -> None:
    """Raise if replicas would refuse the version, since no alias may point at such a one."""
    from draftloop.registry.resolve import load_version, open_target

    target, _ = open_target(replace(config, target=route.target))
    load_version(version, target, route)
    if (slot := recorded_slot(route)) and (reason := why_misfit(route, version, slot, target)):
        raise Misfit(reason)


def _entry(route: Route, version: int) -> Version:
    return next(entry for entry in route.versions() if entry.version == version)
