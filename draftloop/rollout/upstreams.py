"""The learner's side of a rollout to the user's servers: its evidence, and its swaps."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from draftloop.data.traffic import Entry
from draftloop.registry.standing import CHALLENGER, CHAMPION, Standing
from draftloop.rollout.assignment import canary
from draftloop.rollout.fleet import Fleet
from draftloop.rollout.meter import Meter
from draftloop.rollout.statistics import Evidence, Interval

_PROXY_SECONDS = 3600  # with no trace, after which the proxy may have been stopped


class UpstreamRollout:
    def __init__(self, fleet: Fleet, poll_seconds: float) -> None:
        self.fleet = fleet
        self._meter = Meter(fleet.route, fleet.servers.values(), poll_seconds / 2)
        self._intervals: list[Interval] | None = []  # None while a proxy's traces are the evidence

    def evidence(self, entries: Sequence[Entry]) -> Sequence[Evidence]:
        """The traces, while a proxy records acceptance in this trial. Or else /metrics."""
        standing = self.fleet.route.standing()
        proxied = [x.created for x in entries if x.arm and x.created >= standing.trial_since]
        if proxied and time.time() - max(proxied) < _PROXY_SECONDS:
            self._intervals = None
            return entries
        self._intervals = intervals = self._meter.read(standing)
        return intervals or (entries if proxied else [])

    def swap(self, staying: bool) -> None:
        """Make the swaps that are due, and begin an interval on each server that has had one."""
        self.fleet.sync(None if staying or self._intervals is None else self._until_next_command)
        if self._intervals is not None and self.fleet.standing:
            self._intervals = self._meter.read(self.fleet.standing)

    def _until_next_command(self, standing: Standing) -> list[int | None]:
        """What the servers hold while nobody is there to change turns.

        A watch pauses, since its rival is likely slower. A canary goes on, and a single server gets
        the arm with fewer intervals: by the clock, a regular command could meet only one of them.
        """
        if (trial := canary(standing)) is None or len(self.fleet.servers) > 1:
            return self.fleet.assigned(replace(standing, watch=None))
        counts = Counter(x.arm for x in self._intervals or () if x.created >= trial.since)
        return [trial.version if counts[CHALLENGER] <= counts[CHAMPION] else standing.champion]
