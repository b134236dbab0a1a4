"""A trial's evidence from the servers' own /metrics, for when no proxy sees their requests.

Readings and intervals are kept in a file, so an interval may last from one command to the next.
"""

import json
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from draftloop import storage
from draftloop.backends.upstream import Counters
from draftloop.cluster.logs import FaultLog
from draftloop.errors import UserError
from draftloop.registry.standing import Standing
from draftloop.registry.versions import Route
from draftloop.rollout.assignment import arm_of
from draftloop.rollout.server import Label, Server
from draftloop.rollout.statistics import Interval
from draftloop.storage.home import make_folder

FORMAT = 1
_FILE = "intervals.json"
_KEPT = 1000  # intervals of each arm, which is far more than a trial needs


@dataclass(frozen=True)
class Reading:
    time: float
    label: str | None  # the text, which differs for every swap
    counters: Counters


class Meter:
    def __init__(self, route: Route, servers: Collection[Server], least_seconds: float) -> None:
        """An interval ends once it has lasted `least_seconds`, and a request has finished in it."""
        self._route, self._servers, self._least_seconds = route, servers, least_seconds
        self._fault_log = FaultLog()

    def read(self, standing: Standing) -> list[Interval]:
        """Take a reading of each server, and return the trials' intervals, oldest first."""
        if not (standing.canary or standing.watch):
            return []
        folder = make_folder(self._route.store.root, "work", self._route.name)
        with storage.locked(folder / "intervals.lock"):
            file = folder / _FILE
            readings, intervals = parse(file.read_text()) if storage.exists(file) else ({}, [])
            now = time.time()
            for server in self._servers:
                with self._fault_log.survived(f"Reading the metrics of {server.url}"):
                    intervals += self._read(server, readings, standing, now)
            intervals = _recent([x for x in intervals if x.created >= standing.trial_since])
            storage.write_text(file, _text(readings, intervals))
        return intervals

    def _read(
        self, server: Server, readings: dict[str, Reading], standing: Standing, now: float
    ) -> list[Interval]:
        """Update a server's reading, and return any interval that this ends."""
        slot, counters = server.look(), server.counters()
        last, new = readings.get(server.url), Reading(now, slot.label, counters)
        if server.look().label != slot.label:
            return []
        unbroken = last and last.label == slot.label and last.time >= standing.trial_since
        if not (last and unbroken and (added := counters.since(last.counters))):
            readings[server.url] = new  # after a swap or a restart, or in a new trial
            return []
        if not (added.requests and added.drafts) or now - last.time < self._least_seconds:
            return []
        readings[server.url] = new
        if (label := Label.of(slot)) is None or not (arm := arm_of(standing, label.assigned)):
            return []
        tokens = added.drafts + added.accepted
        return [Interval(last.time, arm, label.version, tokens, added.drafts, added.requests)]


def stored_intervals(route: Route) -> list[Interval]:
    """The intervals so far, with no new reading."""
    file = route.store.root / "work" / route.name / _FILE
    return parse(file.read_text())[1] if storage.exists(file) else []


def parse(text: str) -> tuple[dict[str, Reading], list[Interval]]:
    try:
        stored: dict[str, Any] = json.loads(text)
    except json.JSONDecodeError:  # after a power cut. The trial gathers its evidence again
        return {}, []
    if (found := stored["format"]) != FORMAT:
        raise UserError(f"intervals.json has format {found}, and this release reads {FORMAT}.")
    readings = {
        url: Reading(x["time"], x["label"], Counters(**x["counters"]))
        for url, x in stored["readings"].items()
    }
    return readings, [Interval(**fields) for fields in stored["intervals"]]


def _text(readings: dict[str, Reading], intervals: list[Interval]) -> str:
    by_url = {url: asdict(reading) for url, reading in readings.items()}
    return json.dumps(
        {"format": FORMAT, "readings": by_url, "intervals": [*map(asdict, intervals)]}
    )


def _recent(intervals: list[Interval]) -> list[Interval]:
    arms = {interval.arm for interval in intervals}
    kept = [x for arm in arms for x in [y for y in intervals if y.arm == arm][-_KEPT:]]
    return sorted(kept, key=lambda interval: interval.created)
