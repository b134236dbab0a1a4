"""Promote a version that won its canary, and the `promote` and `rollback` commands."""

import logging
import time
from dataclasses import replace

from draftloop import storage
from draftloop.config import Config, Locations
from draftloop.errors import UserError
from draftloop.registry.standing import PINNED, WATCH, Trial
from draftloop.registry.store import Store
from draftloop.registry.versions import Route, Version, find_routes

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
    storage.check(config.storage)
    route = only_route(config.locations, config.target, config.route)
    _check(version, route, config)
    route.protect()
    with route.store.writing():
        route.promote(version)
        route.set_alias(PINNED, version if pin else None)
        route.record(version, "promoted", f"an operator {'pinned' if pin else 'chose'} it")
    return _entry(route, version)


def rollback(config: Config) -> Version:
    """The `rollback` command."""
    storage.check(config.storage)
    route = only_route(config.locations, config.target, config.route)
    previous = route.previous_champion()
    try:
        _check(previous, route, config)
    except UserError as error:
        raise UserError(f"{error} To go further back, promote an earlier version.") from error
    route.protect()
    with route.store.writing():
        deposed, version = route.champion(), route.rollback()
        if route.standing().pinned:
            route.set_alias(PINNED, version)
        if deposed:
            route.record(deposed, "rolled back", f"an operator returned to version {version}")
    return _entry(route, version)


def only_route(locations: Locations, target: str | None, route: str) -> Route:
    routes = find_routes(Store(locations), target, route)
    if not routes:
        whose = f" for {target}" if target else ""
        where = "registry.uri" if locations.registry.uri else locations.home
        raise UserError(f"No drafter is registered{whose} on route {route} in {where}.")
    if len(routes) > 1:
        targets = ", ".join(found.target for found in routes)
        raise UserError(f"Several targets have drafters ({targets}). Pass --target.")
    return routes[0]


def _check(version: int, route: Route, config: Config) -> None:
    """Raise if replicas would refuse the version, since no alias may point at such a one."""
    from draftloop.registry.resolve import load_version, open_target

    load_version(version, *open_target(replace(config, target=route.target)))


def _entry(route: Route, version: int) -> Version:
    return next(entry for entry in route.versions() if entry.version == version)
