"""The measured budget after a burst. Requests and trees are scripted, so long bursts are quick."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from draftloop.drafters.tree import Tree
from draftloop.engine.budget.base import Group, Timing
from draftloop.engine.budget.history import History
from draftloop.engine.budget.measured import MeasuredBudget


@dataclass(eq=False)
class Stream:
    left: int
    cached: int = 100
    observed: int = 0
    decoding = True
    finish_reason = None


class Machine:
    """Four rows are cheap. The drafter makes chains, and each token takes it `cost` of a pass."""

    def __init__(self, seed, cost):
        self._budget = MeasuredBudget(SimpleNamespace(heads=1, head_dim=1, layer_weights=1e9), 8)
        self._group, self._noise, self._cost = Group(self, "greedy"), random.Random(seed), cost
        self.proposals = 0

    def serve(self, streams, tokens, honesty=1.0, slowdown=1.0):
        """Returns the share of steps that had drafts. `honesty` scales the drafter's claims."""
        live, drafted = [Stream(tokens) for _ in range(streams)], []
        while live:
            walks = self._step(live, honesty, slowdown)
            for stream, walk in walks.items():
                stream.left -= 1 + len(walk.path)
                stream.cached += 1 + len(walk.path)
                drafted.append(bool(walk.tree))
            live = [stream for stream in live if stream.left > 0]
        return sum(drafted) / len(drafted)

    def _step(self, live, honesty, slowdown):
        group, timing, noise = self._group, Timing(), self._noise
        work = {stream: range(stream.cached, stream.cached + 1) for stream in live}
        asked = self._budget.ask(work, {group: live})
        trees = {stream: self._chain(budget) for stream, budget in asked.items()}
        if asked:
            self.proposals += 1
            depth = max(1, *map(len, trees.values()))
            timing.catching_up[group] = slowdown * sum(s.cached - s.observed for s in asked) / 250
            # Under load its weights have left the cache, so it is slowed down twice over.
            timing.drafting[group] = slowdown**2 * self._cost * depth * len(asked) ** 0.5
            for stream in asked:
                stream.observed = stream.cached
        trees, walks = self._budget.choose(trees), {}
        for stream in live:
            tree, luck = trees.get(stream, Tree()), noise.random()
            path = [at for at, chance in enumerate(tree.chances) if luck < honesty * chance]
            walks[stream] = SimpleNamespace(tree=tree, path=path, request=stream)
        rows = len(live) + sum(map(len, trees.values()))
        seconds = max(1 + rows / 30, 0.25 + 0.75 * rows / 4)
        timing.target = slowdown * seconds * noise.lognormvariate(0, 0.1)
        self._budget.learn(self._budget.launched(0), walks, timing)
        return walks

    def _chain(self, budget):
        tree, chance = Tree(), 1.0
        while len(tree) < budget.nodes:
            if (chance := chance * self._noise.betavariate(2.8, 1.2)) < budget.floor:
                break
            tree.add(len(tree) - 1, 0, chance)
        return tree


@pytest.mark.parametrize("tokens", [30, 1500])
@pytest.mark.parametrize(
    ("before", "burst"),
    [(6, {}), (6, {"slowdown": 3}), (6, {"honesty": 0.1}), (0, {"slowdown": 3})],
    ids=["alike", "slower machine", "other texts", "straight after the start"],
)
def test_drafting_returns_within_two_requests_of_a_burst(before, burst, tokens):
    for seed, cost in enumerate([0.1, 0.15, 0.2]):
        machine = Machine(seed, cost)
        for _ in range(before):
            machine.serve(1, 48)
        assert machine.serve(16, tokens, **burst) < 0.5
        machine.serve(1, 48)
        assert min(machine.serve(1, 48) for _ in range(2)) > 0.5


def test_bursts_win_a_useless_drafter_no_further_tries(monkeypatch):
    def proposals():
        machine = Machine(0, 0.1)
        for streams in (1, 16, 4, 1) * 6:
            machine.serve(streams, 40, honesty=0)
        return machine.proposals

    tried = proposals()
    monkeypatch.setattr(History, "follow", lambda *_: None)
    assert tried == proposals()
