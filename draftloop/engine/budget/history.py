"""One drafter's acceptance and cost statistics: saved when the load rises, restored when it falls.

A drafter *rests* while drafting would not save time. It is then only probed now and then, so its
statistics change slowly. And a burst of load distorts them, with other texts, a slower machine and
cold probes. Without the saved ones, drafting would return long after the burst.
"""

import math
from collections import deque
from copy import deepcopy
from dataclasses import dataclass, field

from draftloop.drafters.tree import Budget
from draftloop.engine.budget.calibration import Calibration
from draftloop.engine.budget.costs import Costs

_LUCK = 1  # accepted nodes. A drafter with no more gets no second chance, at any load


@dataclass(eq=False)
class Record:
    """How one drafter has done, for one way of sampling."""

    calibration: Calibration = field(default_factory=Calibration)
    costs: Costs = field(default_factory=lambda: Costs(cheap_size=2))  # of requests + nodes
    claims: deque[list[float]] = field(default_factory=lambda: deque(maxlen=48))  # per tree
    prompt_rows: deque[int] = field(default_factory=lambda: deque(maxlen=48))  # likewise
    budget: Budget | None = None  # None while it rests
    credit: float = 0.0  # seconds that probes may take


class History:
    """The record in use, and those that were put aside. Each level of load is twice the last."""

    def __init__(self) -> None:
        self.record = Record()
        self._aside: dict[int, Record] = {}  # by the level at which the drafter paid
        self._burst: Record | None = None  # what the last burst taught, for the next one
        self._level: int | None = None
        self._peak = 0  # the level that the last burst reached
        self._lightest = math.inf  # of the levels at which it has been timed afresh

    def follow(self, load: float) -> None:
        """Choose the record for the load of a new allocation."""
        before, self._level = self._level, (level := int(math.log2(load)))
        if before is None:
            self._lightest = level
        elif level > before:
            self._rise_to(level, before)
        elif level < before:
            self._return_to(level)

    def _rise_to(self, level: int, before: int) -> None:
        if self.record.budget and self.record.calibration.hits > _LUCK:
            self._aside[before] = deepcopy(self.record)
        if self._burst and self._aside and level >= self._peak:
            self.record, self._burst = self._burst, None
        if self._burst is None:
            self._peak = level

    def _return_to(self, level: int) -> None:
        record = self.record
        # A drafter that rests is worth a try at twice the load at which it paid.
        reached = sorted(at for at in self._aside if at >= level - (record.budget is None))
        earlier = [self._aside.pop(at) for at in reached]
        if earlier and record.budget:
            # Dear rows have kept its recent trees small.
            record.claims, record.prompt_rows = earlier[0].claims, earlier[0].prompt_rows
        elif earlier:
            self.record, self._burst = earlier[0], record
        elif level < self._lightest and not record.budget and record.calibration.hits > _LUCK:
            # It has only been timed under a heavier load, so it starts as a new drafter does.
            self.record, self._lightest = Record(record.calibration), level
