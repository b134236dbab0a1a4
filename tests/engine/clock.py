"""A clock that only passes and drafting move, so that the budget is tested with no real timing."""

import random
from unittest.mock import patch

from draftloop.engine.engine import Engine


class Simulation:
    """A pass is nearly flat up to `cheap_rows` and then linear. Every time is off by up to 10%."""

    def __init__(self, target, config, cheap_rows=8, slope=0.01, recorder=None):
        self.now, self.cheap_rows, self._noise = 0.0, cheap_rows, random.Random(0)
        # The budget's first guess follows the processor, and a simulation must not.
        # This clock charges nothing for context, as if the layers were far larger than the keys.
        with (
            patch.object(type(target.kernels), "cheap_rows", 8),
            patch.object(type(target.shape), "layer_weights", 10**12),
        ):
            self.engine = Engine(target, config, lambda: self.now, recorder)
        forward = self.engine.launcher.runner.run

        def timed_forward(tokens, *arguments):
            self.spend(max(1 + slope * len(tokens), 0.25 + 0.75 * len(tokens) / self.cheap_rows))
            return forward(tokens, *arguments)

        self.engine.launcher.runner.run = timed_forward

    def spend(self, seconds):
        self.now += seconds * self._noise.uniform(0.9, 1.1)

    def timed(self, drafter):
        """Each request and node costs it a fiftieth of a pass. Returns the drafter."""
        propose = drafter.propose

        def timed_propose(states, budgets):
            trees = propose(states, budgets)
            self.spend(sum(1 + len(tree) for tree in trees) / 50)
            return trees

        drafter.propose = timed_propose
        return drafter

    def speed(self, prompts, sampling, drafter):
        """Tokens per second once all the prompts are read, and the requests."""
        requests = [self.engine.request(prompt, sampling, drafter) for prompt in prompts]
        for request in requests:
            self.engine.add(request)
        while not all(request.answer for request in requests):
            self.engine.step()
        start, before = self.now, sum(len(request.answer) for request in requests)
        while self.engine.busy:
            self.engine.step()
        return (sum(len(r.answer) for r in requests) - before) / (self.now - start), requests
