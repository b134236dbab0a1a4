"""The budget's two decisions, as pure functions. Both maximise tokens per second.

A pass's *load* is its rows, each with a weight that grows with its context.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftloop.engine.budget.costs import Curve

THRESHOLDS = np.linspace(0.98, 0.02, 25)  # the least chance, per unit of load, that is verified
_PRICED = 1024  # beyond this load, every row has the same price


@dataclass(frozen=True)
class Forecast:
    """What drafting for one group would add to a step, at each of `THRESHOLDS`."""

    tokens: np.ndarray
    nodes: np.ndarray
    load: np.ndarray
    seconds: np.ndarray  # the drafter's own

    @classmethod
    def of(
        cls,
        chances: np.ndarray,
        scale: float,
        requests: int,
        weight: float,
        cost: Curve,
        barren: int = 0,
    ) -> "Forecast":
        """Forecast from recent nodes' `chances`. `scale` turns their number into one step's.

        `barren` more nodes took a row and could give no token.
        """
        verified = chances / weight >= THRESHOLDS[:, None]
        nodes = scale * (verified.sum(1) + barren)
        return cls(scale * (verified @ chances), nodes, weight * nodes, cost(requests + nodes))


@dataclass(frozen=True)
class Outlook:
    paying: list[int]  # the forecasts that are worth their drafter's time
    level: int  # index into `THRESHOLDS`
    rate: float  # tokens per second
    load: float


def foresee(
    forecasts: Sequence[Forecast], requests: int, load: float, cost: Curve, least_gain: float
) -> Outlook:
    """Before drafting: which groups to draft for, if any."""
    best = plain = Outlook([], 0, requests / float(cost(load)), load)
    for index in sorted(range(len(forecasts)), key=lambda at: -forecasts[at].tokens[-1]):
        chosen = [forecasts[at] for at in (*best.paying, index)]
        tokens, loads, seconds = np.sum([[f.tokens, f.load, f.seconds] for f in chosen], 0)
        rates = (requests + tokens) / (cost(load + loads) + seconds)
        if rates[level := int(rates.argmax())] > best.rate:
            best = Outlook([*best.paying, index], level, float(rates[level]), load + loads[level])
    return best if best.rate > (1 + least_gain) * plain.rate else plain


def row_prices(cost: Curve, outlook: Outlook) -> list[float]:
    """What one more row costs in tokens forgone, for each number of rows before it.

    A dear row is priced with the cheap ones behind it, as far as the outlook expects to go.
    """
    loads = np.arange(1, _PRICED)
    further = np.maximum(loads + 1, outlook.load)
    seconds = cost(loads)
    slopes = np.minimum(cost(loads + 1) - seconds, (cost(further) - seconds) / (further - loads))
    return [0.0, *(outlook.rate * slopes).tolist()]


def allot(
    chances: Sequence[Sequence[float]],
    weights: Sequence[float],
    load: float,
    prices: Sequence[float],
) -> list[int]:
    """After drafting: how many of each tree's likeliest nodes to verify.

    Nodes are taken best first, until one is not worth its price. So a node's fate never depends on
    the nodes that follow it, which rejection sampling needs.
    """
    counts = [0] * len(chances)
    nodes = [(chance / weights[at], at) for at, tree in enumerate(chances) for chance in tree]
    for worth, owner in sorted(nodes, key=lambda node: -node[0]):
        if worth <= prices[min(round(load), len(prices) - 1)]:
            break
        counts[owner] += 1
        load += weights[owner]
    return counts
