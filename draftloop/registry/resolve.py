"""From what a user calls a drafter to one that is ready to draft."""

import logging
from pathlib import Path

from draftloop.config import Config
from draftloop.drafters.base import Drafter
from draftloop.drafters.kinds import KINDS
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.store import Store
from draftloop.registry.versions import CHAMPION, Route, Unreachable

log = logging.getLogger(__name__)

FALLBACK = "lookup"  # what `champion` means while there is none


def open_target(config: Config) -> tuple[Target, Route]:
    """The configured target, and the route that holds its drafters."""
    target = Target(Source(config.need_target()), config.engine)
    return target, Route(Store(config), target.source.name, config.route)


def resolve_drafter(name: str, target: Target, route: Route) -> Drafter | None:
    """`name` is `champion`, a version number, a training-free kind, a folder, or `none`."""
    if name == "none":
        return None
    if name == CHAMPION:
        route = route if route.champion() else route.sibling("default")
        name = str(route.champion() or FALLBACK)
    if name.isdecimal():
        drafter = load_version(int(name), target, route)
    elif name in KINDS and not KINDS[name].trainable:
        drafter = KINDS[name](target)
    elif Path(name).expanduser().is_dir():
        drafter = load_drafter(Path(name).expanduser(), target)
    else:
        free = ", ".join(kind for kind in KINDS if not KINDS[kind].trainable)
        fault = "must be trained first, with distill" if name in KINDS else "is not a drafter"
        raise UserError(
            f"'{name}' {fault}. Give champion, a version number, a folder, {free} or none."
        )
    drafter.pack(target.kernels)
    return drafter


def usable_version(version: int, target: Target, route: Route) -> Drafter | None:
    """None, with a warning, for one that replicas would refuse."""
    try:
        return load_version(version, target, route)
    except Unreachable:
        raise
    except UserError as error:
        log.warning("The champion is not compared. %s", error)
        return None


def load_version(version: int, target: Target, route: Route) -> Drafter:
    with route.download(version) as folder:
        drafter = load_drafter(folder, target, f"Version {version} of {route}")
    drafter.version = version
    return drafter
