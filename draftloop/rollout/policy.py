"""From challenger to champion, and back: what to do next, as a pure function.

    gate ──▶ challenger ──canary──▶ champion ──watch──▶ kept, or rolled back
                 └──▶ dropped

The next move follows from the registry's standing alone. So whatever a kill leaves half done, or an
operator has changed, the next call sees it and goes on from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from draftloop.config import LearnConfig
from draftloop.registry.standing import CHALLENGER, CHAMPION, PREVIOUS, Standing, Trial
from draftloop.rollout.statistics import (
    Evidence,
    Interval,
    Ratio,
    requests_in,
    unpaired,
    while_drafting,
)

RIVAL_CHANGED = "the champion that it was compared with has changed"
_SURE = 0.99  # to end a trial early: it is looked at many times
_LIKELY = 0.9  # to end it once it has had its requests
_TOLERANCE = 0.95  # the gate has shown a gain, which few requests or a heavy load may hide
_HARM = 0.8  # a speed that a promotion has to rule out
_FEWEST = 6  # requests per arm: fewer say little even of their own spread
_OVERTIME = 4  # times its requests, after which an unclear canary goes by its estimate
_LONGEST_WAIT = 86400  # seconds: a challenger holds up the retrain that new traffic may need
_PATIENCE = 10  # times the requests that a trial should take
_FEWEST_INTERVALS = 3  # per arm, however many requests they hold
_SWAP_SECONDS = 1800  # in which servers must take a challenger, however busy they are


@dataclass(frozen=True)
class Move:
    action: Literal["start", "drop", "hold", "promote", "promoted by hand", "keep", "roll back"]
    version: int
    reason: str = ""


@dataclass(frozen=True)
class TrialEvidence:
    """What a trial has shown so far. Only requests that count are in `requests`."""

    kind: Literal["canary", "watch"]
    version: int
    rival: int | None
    requests: int
    rival_requests: int
    wanted: int  # of the smaller arm, for a full trial
    set_aside: int  # requests of both arms, from times when neither drafted much
    ratio: float | None = None  # the version's speed over its rival's, once there are enough
    low: float | None = None  # its 95% interval
    high: float | None = None


def evidence_so_far(
    standing: Standing, entries: Sequence[Evidence], wanted: int
) -> list[TrialEvidence]:
    """The evidence of each trial that is under way, counted as `next_move` counts it."""
    found = []
    if trial := standing.canary:
        own, theirs = _arms(entries, trial, CHALLENGER, trial.version)
        found.append(_evidence("canary", trial, own, theirs, wanted))
    if trial := standing.watch:
        theirs, own = _arms(entries, trial, PREVIOUS)
        found.append(_evidence("watch", trial, own, theirs, wanted))
    return found


def _evidence(
    kind: Literal["canary", "watch"],
    trial: Trial,
    own: Sequence[Evidence],
    theirs: Sequence[Evidence],
    wanted: int,
) -> TrialEvidence:
    served = requests_in([*own, *theirs])
    own, theirs = while_drafting(own, theirs)
    counts = requests_in(own), requests_in(theirs)
    found = TrialEvidence(kind, trial.version, trial.rival, *counts, wanted, served - sum(counts))
    if (ratio := _ratio(own, theirs, _FEWEST)) is None:
        return found
    return replace(found, ratio=ratio.value, low=ratio.bound(0.025), high=ratio.bound(0.975))


def next_move(standing: Standing, entries: Sequence[Evidence], config: LearnConfig) -> Move | None:
    if standing.pinned:
        return None
    return _canary(standing, entries, config) or _watch(standing, entries, config)


def _canary(standing: Standing, entries: Sequence[Evidence], config: LearnConfig) -> Move | None:
    trial, challenger = standing.canary, standing.challenger
    if standing.champion is not None and standing.champion in (challenger, trial and trial.version):
        return Move("promoted by hand", standing.champion)
    if trial and trial.version != challenger:
        return Move("drop", trial.version, "it is no longer the challenger")
    if trial is None:
        return None if challenger is None else Move("start", challenger)
    if trial.rival != standing.champion:
        return Move("drop", trial.version, RIVAL_CHANGED)

    wanted = config.canary_requests
    own, theirs = _arms(entries, trial, CHALLENGER, trial.version)
    if not _enough(own, theirs, max(2, wanted // 2)):
        since = trial.since + _SWAP_SECONDS * standing.on_servers
        passed_by = requests_in(x for x in entries if x.steps and x.created >= since)
        if requests_in(own) < wanted // 2 and passed_by > _PATIENCE * wanted / config.canary_share:
            return Move("drop", trial.version, "the replicas did not serve it")
        return None
    lasted = own[-1].created - own[0].created
    own, theirs = while_drafting(own, theirs)
    ratio = _ratio(own, theirs, wanted // 2)
    if ratio is None or (won := _has_won(ratio, requests_in(own) / wanted)) is None:
        if lasted > _LONGEST_WAIT:
            return Move("drop", trial.version, "in a day, too little was drafted to judge it")
        return None
    reason = f"its live speed is {ratio} times the champion's"
    if not won:
        return Move("drop", trial.version, reason)
    return Move("hold" if config.approval else "promote", trial.version, reason)


def _has_won(ratio: Ratio, progress: float) -> bool | None:
    """Whether a canary has won, or None while undecided. `progress` is 1 at its full requests."""
    good = ratio.value >= _TOLERANCE
    if progress >= _OVERTIME:
        return good
    if progress >= 1:
        clear = ratio.bound(1 - _LIKELY) > _HARM if good else ratio.bound(_LIKELY) < 1
    else:
        clear = ratio.bound(1 - _SURE) > 1 if good else ratio.bound(_SURE) < 1
    return good if clear else None


def _watch(standing: Standing, entries: Sequence[Evidence], config: LearnConfig) -> Move | None:
    if (trial := standing.watch) is None:
        return None
    # Before a server's first champion it held a blank drafter, and nothing is slower than that.
    if trial.version != standing.champion or (standing.on_servers and trial.rival is None):
        return Move("keep", trial.version)
    previous, own = while_drafting(*_arms(entries, trial, PREVIOUS))
    if (ratio := _ratio(own, previous, config.canary_requests // 4)) is None:
        return None
    reason = f"its live speed is {ratio} times its predecessor's"
    if ratio.bound(_SURE) < 1 and ratio.value < _TOLERANCE:
        return Move("roll back", trial.version, reason)
    over = requests_in(previous) >= config.canary_requests
    return Move("keep", trial.version, reason) if over else None


def _arms(
    entries: Sequence[Evidence], trial: Trial, arm: str, version: int | None = None
) -> tuple[list[Evidence], list[Evidence]]:
    """An arm's requests, and the champion's from the same stretch of time."""
    during = [entry for entry in entries if entry.created >= trial.since]
    theirs = [e for e in during if e.arm == arm and version in (None, e.version)]
    start = theirs[0].created if theirs else float("inf")
    return theirs, [entry for entry in during if entry.arm == CHAMPION and entry.created >= start]


def _ratio(new: Sequence[Evidence], old: Sequence[Evidence], least: int) -> Ratio | None:
    """The new arm's speed over the old one's, or None if either has too few requests."""
    if not _enough(new, old, max(_FEWEST, least)):
        return None
    ours, theirs = ([(entry.tokens, entry.passes) for entry in arm] for arm in (new, old))
    ratio = unpaired(ours, theirs)
    return replace(ratio, unit="intervals") if isinstance(new[0], Interval) else ratio


def _enough(one: Sequence[Evidence], other: Sequence[Evidence], requests: int) -> bool:
    units = min(requests, _FEWEST_INTERVALS)
    return all(requests_in(arm) >= requests and len(arm) >= units for arm in (one, other))
