"""The draft budget for drafters in a graph, which chooses among a few tree sizes by their timings.

A tree's nodes are ranked, and a smaller tree is nearly the start of a larger one. So one table, of
how often the node of each rank is accepted, forecasts every size.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from draftloop.drafters.base import Drafter
from draftloop.engine.budget.base import Group, Mode
from draftloop.engine.budget.costs import Costs, Curve
from draftloop.engine.capacity import MOST_NODES

SIZES = (0, 1, 2, 3, 7, 15, 31)  # nodes. With the root, they fill a power of two
_PROBED = 4  # requests on which a resting drafter is tried
_PROBE_SHARE = 0.01  # of all time, for trying the next larger size
_MEMORY = 0.995  # per tree
_LIFETIME = 12  # steps for which a choice is kept while the batch stays alike
_WAKING = 0.04  # the gain that ends a rest


class Ask(NamedTuple):
    nodes: int
    requests: int  # how many of the group get a tree
    probe: bool = False


def request_bucket(requests: int) -> int:
    """The padded size of a drafting batch: a power of two, or half as much again."""
    power = 1 << (requests - 1).bit_length()
    return 3 * power // 4 if power >= 8 and 4 * requests <= 3 * power else power


@dataclass
class Record:
    """How one drafter has done, for one way of sampling. Its first figures are hopeful."""

    tried: np.ndarray = field(default_factory=lambda: np.full(SIZES[-1], 2.0))
    accepted: np.ndarray = field(default_factory=lambda: 1.4 / np.arange(1, SIZES[-1] + 1))
    seconds: dict[tuple[int, int], float] = field(default_factory=dict)  # by nodes and bucket
    size: int = 0  # index into `SIZES`
    credit: float = 0.0  # seconds that probes may take

    def gains(self) -> np.ndarray:
        """The draft tokens that a tree of each of `SIZES` gets accepted."""
        return np.r_[0, (self.accepted / self.tried).cumsum()][list(SIZES)]

    def drafting(self, requests: int) -> np.ndarray:
        """The seconds of each size. One that has not been timed is hoped to cost no more."""
        known = [self.seconds.get((nodes, request_bucket(requests)), 0.0) for nodes in SIZES]
        return np.maximum.accumulate(known)


class BucketBudget:
    def __init__(self, cheap_rows: int) -> None:
        self._passes, self._noise = Costs(cheap_rows), np.random.default_rng(0)
        self._records: WeakKeyDictionary[Drafter, dict[Mode, Record]] = WeakKeyDictionary()
        self._cost: Curve | None = None
        self._chosen_for: object = None
        self._age = 0

    def ask(self, groups: Mapping[Group, int], requests: int, rows: int) -> dict[Group, Ask]:
        """What to draft for groups of those sizes, in a pass of `requests` and `rows` without."""
        if not self._passes.timings:
            return {}
        records = {group: self._record(group) for group in groups}
        key = [(id(records[group]), request_bucket(n)) for group, n in groups.items()]
        if self._age >= min(_LIFETIME, self._passes.timings // 4) or key != self._chosen_for:
            self._choose([(records[group], n) for group, n in groups.items()], requests)
            self._chosen_for, self._age = key, 0
        self._age += 1
        asked = {}
        for group, count in groups.items():
            record = records[group]
            if record.credit >= 0 and rows == requests and record.size + 1 < len(SIZES):
                some = count if record.size else min(count, _PROBED)
                if some * SIZES[record.size + 1] <= MOST_NODES:
                    asked[group] = Ask(SIZES[record.size + 1], some, probe=True)
            if record.size and group not in asked:
                asked[group] = Ask(SIZES[record.size], count)
        return asked

    def _choose(self, groups: Sequence[tuple[Record, int]], requests: int) -> None:
        """Give each group in turn the size that adds most to the tokens per second."""
        cost = self._cost = self._passes.sample(self._noise)
        tokens, rows, seconds, sizes = float(requests), requests, 0.0, np.array(SIZES)
        for record, count in sorted(groups, key=lambda pair: -pair[1]):
            more, drafting = count * record.gains(), record.drafting(count)
            rates = (tokens + more) / (cost(rows + count * sizes) + seconds + drafting)
            rates[rows - requests + count * sizes > MOST_NODES] = 0
            rates[0] *= 1 if record.size else 1 + _WAKING
            record.size = at = int(rates.argmax())
            tokens, rows, seconds = (
                tokens + more[at],
                rows + count * SIZES[at],
                seconds + drafting[at],
            )

    def learn_pass(self, rows: int, nodes: int, seconds: float, prefills: bool) -> float:
        """Take in a pass's time. Returns it over that of the same pass with no drafts."""
        if not prefills:
            self._passes.record(rows, seconds)
        for records in self._records.values():
            for record in records.values():
                record.credit = min(0.0, record.credit + _PROBE_SHARE * seconds)
        if not (nodes and self._cost):
            return 1.0
        longer, shorter = self._cost(np.array([rows, rows - nodes]))
        return float(longer / shorter)

    def learn_trees(
        self, group: Group, ask: Ask, accepted: np.ndarray, times: tuple[float, float] | None
    ) -> None:
        """Take in `ask.requests` trees, of which the nodes with the ranks in `accepted` were kept.

        `times` has the drafting's seconds and all that the trees cost, unless a graph was captured.
        """
        record, ranks = self._record(group), slice(ask.nodes)
        fading = _MEMORY ** min(ask.requests, 32)
        record.tried[ranks] = fading * record.tried[ranks] + ask.requests
        hits = np.bincount(accepted, minlength=ask.nodes)
        record.accepted[ranks] = fading * record.accepted[ranks] + hits
        if times:
            key, (seconds, extra) = (ask.nodes, request_bucket(ask.requests)), times
            if key not in record.seconds:
                record.seconds[key], self._age = seconds, _LIFETIME  # it was chosen on a hope
            before = record.seconds[key]
            record.seconds[key] = min(seconds, before + 0.2 * (min(seconds, 2 * before) - before))
            record.credit -= extra * ask.probe

    def forget(self, drafter: Drafter) -> None:
        self._records.pop(drafter, None)

    def _record(self, group: Group) -> Record:
        return self._records.setdefault(group.drafter, defaultdict(Record))[group.mode]
