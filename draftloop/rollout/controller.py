"""The rollout controller: makes the policy's moves in the registry, prunes it, charts traffic."""

import time
from collections.abc import Sequence

from draftloop.config import LearnConfig
from draftloop.data.traffic import Entry
from draftloop.models.source import Source
from draftloop.registry.checkpoint import fits
from draftloop.registry.runs import open_run
from draftloop.registry.standing import CANARY, CHALLENGER, CHAMPION, PINNED, WATCH, Standing, Trial
from draftloop.registry.versions import Route
from draftloop.rollout.policy import RIVAL_CHANGED, Move, next_move
from draftloop.rollout.promotion import promote_challenger, set_stage
from draftloop.rollout.statistics import Evidence
from draftloop.storage import write_text

GATED = "gated"  # a version's `stage` from its registration until it is made challenger
_HELD = "awaiting approval"
_CHAMPIONS_KEPT = 5
_POINT = 16  # requests per point of the live chart


def advance(
    route: Route, entries: Sequence[Evidence], served: Source | None, config: LearnConfig
) -> list[Move]:
    """Make every move that is due. `served` is the target, if the replicas run its weights too."""
    moves: list[Move] = []
    if not route.store.exists:
        return moves
    route.protect()
    with route.store.writing():
        if served:
            _set_aside(route, served)
        _challenge_with_newest(route)
        while move := next_move(standing := route.standing(), entries, config):
            if move.action == "hold" and route.facts(move.version).get("stage") == _HELD:
                break
            _make(move, route, standing)
            moves.append(move)
    return moves


def _make(move: Move, route: Route, standing: Standing) -> None:
    """Make a move. Its last write is the one that stops it being the next move."""
    version = move.version
    match move.action:
        case "start":
            set_stage(route, version, "canary", "it serves a share of the traffic")
            route.set_trial(CANARY, Trial(version, standing.champion, time.time()))
        case "hold":
            set_stage(route, version, _HELD, move.reason)
        case "drop":
            if standing.challenger == version or route.facts(version).get("stage") != "dropped":
                set_stage(route, version, "dropped", move.reason)
        case "promote":
            promote_challenger(route, version, standing.champion, move.reason)
        case "promoted by hand":
            if route.facts(version).get("stage") != "promoted":
                set_stage(route, version, "promoted", "an operator made it champion")
        case "keep":
            if move.reason:
                set_stage(route, version, "kept", move.reason)
            route.set_trial(WATCH, None)
        case "roll back":
            set_stage(route, version, "rolled back", move.reason)
            route.depose(standing.watch.rival if standing.watch else None)
    if move.action in ("drop", "promoted by hand"):  # either ends the canary
        if standing.challenger == version:
            route.set_alias(CHALLENGER, None)
        route.set_trial(CANARY, None)


def _challenge_with_newest(route: Route) -> None:
    standing, facts = route.standing(), route.all_facts()
    if not facts or standing.challenger or standing.canary or standing.pinned:
        return
    newest = max(facts)
    if facts[newest].get("stage") == GATED:
        if facts[newest].get("compared_with") == (standing.champion and str(standing.champion)):
            route.set_alias(CHALLENGER, newest)
        else:
            set_stage(route, newest, "dropped", RIVAL_CHANGED)


def _set_aside(route: Route, served: Source) -> None:
    """Take out of service the versions that replicas would refuse."""
    standing = route.standing()
    for alias, version in (CHALLENGER, standing.challenger), (CHAMPION, standing.champion):
        if version and not fits(route.facts(version), served):
            set_stage(route, version, "set aside", "it does not fit the changed target")
            for name in (PINNED, alias) if alias == CHAMPION else (alias,):
                route.set_alias(name, None)


def prune(route: Route, keep: int) -> list[int]:
    """Delete the loop's own old versions. Those that `distill` made are the user's."""
    with route.store.writing():
        facts = route.all_facts()
        needed = {version.version for version in route.versions() if version.aliases}
        needed |= {*route.champions()[-_CHAMPIONS_KEPT:], *route.standing().serving}
        old = [v for v in sorted(facts)[:-keep] if "data_until" in facts[v] and v not in needed]
        for version in old:
            route.delete(version)
    return old


def chart(route: Route, entries: Sequence[Entry]) -> None:
    """Add the newest traffic to the route's `live` run. A point's step counts the requests."""
    folder = route.store.root / "work" / route.name
    cursor = folder / "charted"
    until, count = map(float, cursor.read_text().split()) if cursor.exists() else (0.0, 0.0)
    fresh = [entry for entry in entries if entry.created > until and entry.arm]
    if len(fresh) < _POINT:
        return
    size = max(_POINT, len(fresh) // 20)
    with open_run(route, "live", {}, folder / "live_run") as run:
        for start in range(0, len(fresh) - size + 1, size):
            point = fresh[start : start + size]
            until, count = point[-1].created, count + size
            tokens = sum(entry.tokens for entry in point)
            metrics = {
                "live_tokens_per_step": tokens / sum(entry.steps for entry in point),
                "live_version": max(entry.version or 0 for entry in point),
            }
            run.log(metrics, int(count), until)
    write_text(cursor, f"{until} {count}")
