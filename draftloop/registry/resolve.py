"""Load a drafter by the name that a user gives it."""

import logging
from pathlib import Path

from draftloop.config import Config
from draftloop.drafters.base import Drafter
from draftloop.drafters.hybrid import hybrid_of
from draftloop.drafters.kinds import KINDS
from draftloop.drafters.staged import Staged
from draftloop.errors import UserError
from draftloop.models.source import Source
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter
from draftloop.registry.standing import CHAMPION
from draftloop.registry.store import Store
from draftloop.registry.versions import Route, Unreachable

log = logging.getLogger(__name__)

FALLBACK = "lookup"  # what `champion` means while there is none


def open_target(config: Config) -> tuple[Target, Route]:
    """The configured target, and the route that holds its drafters."""
    target = Target(Source(config.need_target(), config.revision), config.engine)
    return target, Route(Store(config.locations), target.source.name, config.route)


def resolve_drafter(name: str, target: Target, route: Route) -> Drafter | None:
    """Find a drafter, and pack it for the target's kernels. The name `none` gives None."""
    if name == "none":
        return None
    drafter = find_drafter(name, target, route)
    drafter.pack(target.kernels)
    return drafter


def find_drafter(name: str, target: Target, route: Route) -> Drafter:
    """Load `champion`, a version number, a kind that needs no training, a folder, or two as `A+B`.

    In `A@B`, B drafts for A. A kind may have options: `suffix:max_tokens=1000`.
    """
    if name == CHAMPION:
        route = next((owner for owner in route.with_fallback() if owner.champion()), route)
        name = str(route.champion() or FALLBACK)
    if name.isdecimal():
        return load_version(int(name), target, route)
    kind, _, listed = name.partition(":")
    if kind in KINDS and not KINDS[kind].trainable and not {"+", "@"} & set(name):
        options = {k: v for k, _, v in (pair.partition("=") for pair in listed.split(",") if pair)}
        return KINDS[kind](target, KINDS[kind].Config.checked(options, f"{kind}:"))
    if name and Path(name).expanduser().is_dir():
        return load_drafter(Path(name).expanduser(), target)
    if name in KINDS and (shipped := KINDS[name].shipped(target)):
        return shipped
    if name.count("@") == 1 and "+" not in name:
        return Staged(*(find_drafter(part, target, route) for part in name.split("@")))
    if name.count("+") == 1:
        first, second = parts = [find_drafter(part, target, route) for part in name.split("+")]
        pair = hybrid_of(type(first), type(second))(target, None, parts)
        pair.version = first.version or second.version
        return pair
    free = ", ".join(kind for kind in KINDS if not KINDS[kind].trainable)
    fault = "must be trained first, with distill" if name in KINDS else "is not a drafter"
    raise UserError(
        f"'{name}' {fault}. Give champion, a version number, a folder, {free}, A+B, A@B or none."
    )


def usable_version(version: int, target: Target, route: Route) -> Drafter | None:
    """Load a version, or warn and return None if replicas would refuse it."""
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
