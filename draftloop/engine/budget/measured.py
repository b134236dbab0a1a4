"""The draft budget that adapts to the machine, the load and the drafter, by timing real steps.

As in SmartSpec (Liu et al., 2024) it aims at tokens per second, and may choose no drafts at all.
As in TETRIS (Wu et al., 2025) all requests' nodes compete for the same rows. As in Sequoia (Chen et
al., 2024) a row's price is measured, and as in SpecDec++ (Huang et al., 2024) a drafter stops where
its confidence falls below that price.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from draftloop.drafters.base import Drafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.batch import Work
from draftloop.engine.budget.base import Group, Mode, Timing
from draftloop.engine.budget.calibration import Calibration
from draftloop.engine.budget.choice import THRESHOLDS, Forecast, allot, foresee, row_prices
from draftloop.engine.budget.costs import Costs, Curve
from draftloop.engine.budget.history import History, Record
from draftloop.engine.request import Request
from draftloop.engine.walk import Walk
from draftloop.models.layers.shape import Shape

_LARGEST_TREE = 64
_ALLOCATION_STEPS = 12  # one takes a millisecond, so it is kept while the batch stays alike
_WAKING = 0.04  # the gain that ends a rest: the drafter has to catch up, and forecasts are noisy
_PROBE = Budget(nodes=3)  # how a resting drafter is tried, on at most `_PROBED` requests
_PROBED = 4
_PROBE_SHARE = 0.01  # of all time
_FIRST_TREES = 4  # that a new drafter may show, whatever they cost


@dataclass
class Allocation:
    records: set[Record]
    load: float  # of the decoding requests, with no drafts
    cost: Curve
    prices: list[float]
    lifetime: int
    age: int = 0

    def suits(self, records: set[Record], load: float) -> bool:
        return (
            self.age < self.lifetime and records == self.records and 0.85 < load / self.load < 1.15
        )


@dataclass
class Step:
    groups: Mapping[Group, list[Request]]
    weights: dict[Request, float]
    load: float  # with no drafts
    prefills: bool
    other_nodes: int = 0


class MeasuredBudget:
    def __init__(self, shape: Shape, cheap_rows: int) -> None:
        self._passes = Costs(cheap_rows)
        self._histories: WeakKeyDictionary[Drafter, dict[Mode, History]] = WeakKeyDictionary()
        self._noise = np.random.default_rng(0)
        self._allocation: Allocation | None = None
        self._step: Step | None = None
        # Attending to one key, in rows.
        self._key_weight = 2 * shape.heads * shape.head_dim / shape.layer_weights

    def ask(self, work: Work, groups: Mapping[Group, list[Request]]) -> dict[Request, Budget]:
        # A short context weighs exactly 1, so that loads fall on the bends of the cost curve.
        weights = {r: max(1.0, 0.9 + self._key_weight * text.stop) for r, text in work.items()}
        load = sum(weights[request] * len(text) for request, text in work.items())
        decoding = [weights[request] for request in work if request.decoding]
        step = self._step = Step(groups, weights, load, prefills=len(decoding) < len(work))
        if not groups or not self._passes.timings:
            return {}
        if not (
            self._allocation
            and self._allocation.suits(set(map(self._record, groups)), sum(decoding))
        ):
            self._allocation = self._allocate(step, decoding)

        budgets: dict[Request, Budget] = {}
        for group, requests in groups.items():
            record = self._record(group)
            if record.budget:
                budgets |= dict.fromkeys(requests, record.budget)
            elif record.credit >= 0:
                nearest = sorted(requests, key=lambda request: request.cached - request.observed)
                budgets |= dict.fromkeys(nearest[:_PROBED], _PROBE)
        return budgets

    def choose(self, trees: dict[Request, Tree]) -> dict[Request, Tree]:
        """Prune the trees to the nodes that pay. A probing request keeps all of its nodes."""
        step, allocation, chances = self._step, self._allocation, {}
        if not (trees and step and allocation):
            return trees
        for group, requests in step.groups.items():
            record = self._record(group)
            for request in filter(trees.__contains__, requests):
                if record.budget:
                    chances[request] = list(map(record.calibration, trees[request].chances))
        weights = [step.weights[request] for request in chances]
        counts = allot(list(chances.values()), weights, step.load, allocation.prices)
        kept = trees | {r: trees[r].pruned(count) for r, count in zip(chances, counts, strict=True)}
        for group, requests in step.groups.items():
            for request in filter(trees.__contains__, requests):
                _note(self._record(group), trees[request], kept[request])
        return kept

    def launched(self, other_nodes: int) -> Step | None:
        step, self._step = self._step, None  # or an idle engine would keep a drafter alive
        if step:
            step.other_nodes = other_nodes
        return step

    def learn(self, step: Step | None, walks: Mapping[Request, Walk], timing: Timing) -> float:
        if step is None:
            return 1.0
        load = step.load + sum(step.weights[r] * len(walk.tree) for r, walk in walks.items())
        load += step.other_nodes
        if not step.prefills:  # a prompt's rows skip the head, and would look too cheap
            self._passes.record(load, timing.target)
        if (allocation := self._allocation) is None:
            return 1.0
        allocation.age += 1
        for group, requests in step.groups.items():
            record = self._record(group)
            record.credit = min(0.0, record.credit + _PROBE_SHARE * timing.target)
            if group not in timing.drafting:
                continue
            theirs = [walks[request] for request in requests if request in walks]
            _calibrate(record.calibration, theirs)
            nodes = sum(len(walk.tree) for walk in theirs)
            asked = len(requests) if record.budget else min(_PROBED, len(requests))
            record.costs.record(asked + nodes, timing.drafting[group])
            if len(record.claims) <= _FIRST_TREES:
                allocation.lifetime = 0
            elif not record.budget:
                rows = float(allocation.cost(step.load + nodes) - allocation.cost(step.load))
                record.credit -= timing.catching_up[group] + timing.drafting[group] + rows
        return (
            float(allocation.cost(load) / allocation.cost(step.load)) if load > step.load else 1.0
        )

    def forget(self, drafter: Drafter) -> None:
        self._histories.pop(drafter, None)

    def _history(self, group: Group) -> History:
        return self._histories.setdefault(group.drafter, defaultdict(History))[group.mode]

    def _record(self, group: Group) -> Record:
        return self._history(group).record

    def _allocate(self, step: Step, decoding: list[float]) -> Allocation:
        """Decide which groups to draft for and the price of a row, and set their budgets."""
        for group in step.groups:
            self._history(group).follow(sum(decoding))
        weights = {
            self._record(group): [step.weights[request] for request in requests]
            for group, requests in step.groups.items()
        }
        resting = not any(record.budget for record in weights)
        for record in weights:
            record.calibration.refit(self._allocation.age if self._allocation else 0)
            record.budget = None
        tried = [record for record in weights if record.costs.timings]
        forecasts = [self._forecast(record, weights[record]) for record in tried]
        cost = self._passes.sample(self._noise)
        outlook = foresee(
            forecasts, len(decoding), sum(decoding), cost, _WAKING if resting else 0.0
        )

        # Trees show nothing below their floor, so the price of a row has to be able to lower it.
        near = outlook.load * np.array([1 / 1.2, 1.2])
        price = outlook.rate * np.diff(cost(near))[0] / np.diff(near)[0]
        floor = min(THRESHOLDS[outlook.level], price)
        for index in outlook.paying:
            record = tried[index]
            usual = forecasts[index].nodes[outlook.level] / len(weights[record])
            least = record.calibration.claim_for(floor * min(weights[record]))
            record.budget = Budget(min(_LARGEST_TREE, math.ceil(1.15 * usual + 0.6)), least)
        lifetime = min(_ALLOCATION_STEPS, self._passes.timings // 4)
        return Allocation(set(weights), sum(decoding), cost, row_prices(cost, outlook), lifetime)

    def _forecast(self, record: Record, weights: list[float]) -> Forecast:
        chances = np.array([record.calibration(claim) for tree in record.claims for claim in tree])
        scale, cost = len(weights) / max(1, len(record.claims)), record.costs.sample(self._noise)
        weight = sum(weights) / len(weights)
        return Forecast.of(chances, scale, len(weights), weight, cost, sum(record.prompt_rows))


def _note(record: Record, tree: Tree, kept: Tree) -> None:
    """Keep a tree's claims. What prompt tokens gain is in the next tree's, so they are only a cost.

    A resting drafter is asked for no next tree, and so its prompt tokens are taken at their word.
    """
    nodes = zip(tree.tokens, tree.chances, strict=True)
    record.claims.append([claim for token, claim in nodes if token >= 0 or not record.budget])
    record.prompt_rows.append(sum(token < 0 for token in kept.tokens) if record.budget else 0)


def _calibrate(calibration: Calibration, walks: list[Walk]) -> None:
    for walk in walks:
        if walk.request.finish_reason is None:  # or the walk says nothing of the nodes below
            for node, claim in enumerate(walk.tree.chances):
                if node not in walk.tree.probes:
                    calibration.record(claim, node in walk.path)
