"""The scorer: a drafter's acceptance length on held-out answers, and what its drafting costs."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import isclose
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from draftloop.drafters.base import Drafter, Sample
from draftloop.drafters.parts.tree_policy import Search, Shortlisted, State
from draftloop.drafters.tree import Budget, Tree
from draftloop.engine.budget.buckets import SIZES
from draftloop.engine.config import EngineConfig
from draftloop.engine.replay import Acceptance, replay
from draftloop.engine.timing import graph_seconds, pass_seconds
from draftloop.models.target import Target
from draftloop.registry.portable.fitting import as_served

FIXED_COST = "DRAFTLOOP_DRAFTING_COST"  # if set, every trained drafter's cost, with no timing
_MOST_CPU_NODES = 7
_TIMED_ANSWERS, _TIMED_TOKENS, _ROUNDS = 4, 48, 3
_SAME_SIZE = 0.1  # the relative difference in weights that a grown draft vocabulary may make


@dataclass(frozen=True)
class Scores:
    recent: Sequence[Acceptance]
    older: Sequence[Acceptance] = ()  # shows what a retrain has forgotten
    drafting_cost: float = 0.0  # of one step, in forward passes of the target


class Contender(NamedTuple):
    """An unpacked drafter, and the held-out samples with the hidden states that it takes."""

    drafter: Drafter
    recent: Iterable[Sample]
    older: Iterable[Sample] = ()


@dataclass
class Scorer:
    target: Target
    engine: EngineConfig
    pause: Callable[[], None] = lambda: None  # called between pieces of work, and never timed

    @property
    def budget(self) -> Budget:
        """The draft budget: about what one stream gets, and fixed so that versions compare."""
        nodes = min(self.target.kernels.cheap_rows - 1, SIZES[-1])
        if self.target.device.type == "cpu":  # stored scores stay comparable when a tile grows
            nodes = min(nodes, _MOST_CPU_NODES)
        return Budget(self.engine.budget or nodes, branches=self.engine.branches)

    def compare(self, *contenders: Contender) -> list[Scores]:
        """Pack and score each. Their costs matter only to a choice, so equal ones are left at 0."""
        drafters = [contender.drafter for contender in contenders]
        alike = all(_same_shape(drafters[0], other) for other in drafters[1:])
        scores, timed = [], []
        for drafter, recent, older in contenders:
            drafter.pack(self.target.kernels)
            answers, first = [], list[Sample]()
            for sample in recent:
                answers += self.replay(drafter, [sample])
                if answers[-1].accepted and len(first) < _TIMED_ANSWERS:
                    first.append(sample)
            scores.append(Scores(answers, self.replay(drafter, older)))
            timed.append(first)
        # Only jitter could tell alike ones apart, and a target that cannot run cannot be timed.
        if alike or not all(timed) or self.target.obstacle():
            return scores
        if fixed := os.environ.get(FIXED_COST):
            costs = [float(fixed) * drafter.trainable for drafter in drafters]
        else:
            drafting, forward = self.seconds(drafters, timed)
            costs = [seconds / forward for seconds in drafting]
        return [replace(own, drafting_cost=cost) for own, cost in zip(scores, costs, strict=True)]

    def replay(self, drafter: Drafter, samples: Iterable[Sample]) -> list[Acceptance]:
        """How a packed drafter would have done on those samples, with a stream to itself."""
        answers = []
        for sample in samples:
            answers.append(replay(drafter, sample, self.budget))
            self.pause()
        return answers

    def seconds(
        self, drafters: Sequence[Drafter], samples: Sequence[Sequence[Sample]]
    ) -> tuple[list[float], float]:
        """Each packed drafter's time per step on its samples, and the target's per forward pass.

        They take turns, so that a slow spell of the machine hits all of them. Each step counts at
        its fastest of several rounds, which also leaves out warming up.
        """
        if self.target.graphable:  # from the host, a drafter would take several times as long
            first = samples[0][0]
            return graph_seconds(
                self.target, drafters, self.budget, first.text[: first.prompt_length]
            )
        rows, forward = self.budget.nodes + 1, float("inf")
        context = min(samples[0][0].prompt_length, self.target.shape.context - rows)
        rounds: list[list[list[float]]] = [[] for _ in drafters]  # [drafter, round, step]
        for _ in range(_ROUNDS):
            for drafter, own, times in zip(drafters, samples, rounds, strict=True):
                times.append([s for x in own[:_TIMED_ANSWERS] for s in self._steps(drafter, x)])
            forward = min(forward, pass_seconds(self.target, [rows], context)[rows])
        return [fmean(map(min, zip(*times, strict=False))) for times in rounds], forward

    def _steps(self, drafter: Drafter, sample: Sample) -> list[float]:
        """The seconds of each step on the start of an answer, without the drafter's prefill."""
        start = replace(sample, text=sample.text[: sample.prompt_length + _TIMED_TOKENS])
        stopwatch: Any = _Stopwatch(drafter)
        replay(stopwatch, start, self.budget)
        self.pause()
        return stopwatch.steps[1:] or stopwatch.steps


@dataclass(kw_only=True)
class ChainScorer(Scorer):
    """Scores drafters as a server would run their exports, and counts as vLLM does."""

    length: int  # of the chain
    copies: bool  # whether the server runs a copy head

    @property
    def budget(self) -> Budget:
        return Budget(self.length, branches=1)

    def compare(self, *contenders: Contender) -> list[Scores]:
        """Score each. A server drafts its whole chain in every step, so they all cost the same."""
        scores = []
        for drafter, recent, older in contenders:
            if drafter.trainable:
                drafter = as_served(drafter, self.length, self.copies, min_gain=0)
            drafter.pack(self.target.kernels)
            scores.append(Scores(self.replay(drafter, recent), self.replay(drafter, older)))
        return scores

    def replay(self, drafter: Drafter, samples: Iterable[Sample]) -> list[Acceptance]:
        """vLLM counts the target's own token in every step, even if the answer ends before it."""
        answers = []
        for sample in samples:
            cut: Any = _UntilWrong(drafter, sample.text) if drafter.trainable else drafter
            answers += super().replay(cut, [sample])
        return [replace(x, tokens=len(x.accepted) + sum(x.accepted)) for x in answers]


class _UntilWrong:
    """Stands in for a drafter and its head, and saves drafting a chain beyond a wrong token."""

    def __init__(self, drafter: Any, text: Sequence[int]) -> None:
        self._drafter, self._text, self.head = drafter, text, self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._drafter, name)

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        return self._drafter.tree_policy.grow(self, states, budgets)

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        [search], [(tokens, shares)] = searches, self._drafter.head.likeliest(searches, outputs)
        at = len(search.state.text) + len(search.paths()[0])
        yield tokens, shares * (tokens[0, 0] in self._text[at : at + 1])


class _Stopwatch:
    """Stands in for a drafter, and times its steps, without any pass of the target between them."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._begun, self.steps = drafter, 0.0, list[float]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._drafter, name)

    def observe(self, *arguments: Any) -> None:
        self._drafter.target.kernels.wait()
        self._begun = time.perf_counter()
        self._drafter.observe(*arguments)

    def propose(self, *arguments: Any) -> list[Tree]:
        trees = self._drafter.propose(*arguments)  # which are on the host, so the device is done
        self.steps.append(time.perf_counter() - self._begun)
        return trees


def _same_shape(one: Drafter, other: Drafter) -> bool:
    """Whether two unpacked drafters are of one kind and about one size, and so cost the same."""
    sizes = (sum(weight.numel() for weight in x.parameters()) for x in (one, other))
    return one.kind == other.kind and isclose(*sizes, rel_tol=_SAME_SIZE)
