"""Which version each server should hold, as a pure function of the standing and the time.

A server holds one drafter, so a trial cannot draw an arm for each request. Of several servers, some
hold the trial's version. A single server holds it for one turn in every few, starting with the
first. Every process works out the same answer, so none undoes another's swap.
"""

from draftloop.config import LearnConfig
from draftloop.registry.standing import CHALLENGER, CHAMPION, PREVIOUS, Standing, Trial

_TURNS_IN_PLACE = 5  # then other servers take over: one may be down, or get odd traffic


def assign(
    standing: Standing, servers: int, now: float, turn_seconds: float, config: LearnConfig
) -> list[int | None]:
    """Each server's version. None is what drafts while the route has no champion."""
    if trial := canary(standing):
        other, share = trial.version, config.canary_share
    elif (trial := watch(standing)) and trial.rival is not None:
        other, share = trial.rival, config.watch_share
    else:
        return [standing.champion] * servers
    turn = int(max(0, now - trial.since) // turn_seconds)
    if servers == 1:
        return [standing.champion if turn % round(1 / share) else other]
    count = max(1, int(share * servers))
    first = turn // _TURNS_IN_PLACE * count
    return [other if (at - first) % servers < count else standing.champion for at in range(servers)]


def arm_of(standing: Standing, version: int | None) -> str | None:
    """The arm that a server is in while it holds that version. None is no evidence."""
    if version == standing.champion:
        return CHAMPION
    if (trial := canary(standing)) and version == trial.version:
        return CHALLENGER
    return PREVIOUS if (trial := watch(standing)) and version == trial.rival else None


def canary(standing: Standing) -> Trial | None:
    """The canary, unless an operator's move has overtaken it."""
    trial = standing.canary
    current = trial and trial.version == standing.challenger != standing.champion
    return trial if current and not standing.pinned else None


def watch(standing: Standing) -> Trial | None:
    """The watch, unless an operator's move has overtaken it."""
    trial = standing.watch
    return trial if trial and trial.version == standing.champion and not standing.pinned else None
