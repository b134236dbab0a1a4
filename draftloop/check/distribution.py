"""A chi-square test of whole sampled answers against the target's own probabilities."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import torch

from draftloop.drafters.base import Drafter
from draftloop.engine.engine import Engine
from draftloop.engine.options import Sampling
from draftloop.engine.request import Request
from draftloop.kernels.rows import Segment
from draftloop.models.cache.pages import new_cache, pages_for
from draftloop.models.target import Target

_BIAS = 100.0  # leaves no chance to any other token
_FEWEST_EXPECTED = 5  # per cell, for the statistic to follow its distribution


class Experiment:
    """Answers of `length` tokens from a small `alphabet`, so that each can be counted."""

    def __init__(
        self,
        target: Target,
        prompt: list[int],
        alphabet: Sequence[int],
        length: int,
        temperature: float,
    ) -> None:
        self.prompt, self.alphabet = prompt, list(alphabet)
        bias = dict.fromkeys(alphabet, _BIAS)
        self.sampling = Sampling(
            max_tokens=length, temperature=temperature, logit_bias=bias, ignore_eos=True
        )
        self._chances = self._exact_chances(target, length, temperature)

    @torch.no_grad()
    def _exact_chances(
        self, target: Target, length: int, temperature: float
    ) -> dict[tuple[int, ...], float]:
        """Every answer's probability, from forward passes with none of the engine's sampling."""
        size = len(self.prompt) + length - 1
        cache = new_cache(target.shape, target.shape.layers, pages_for(size) + 1, target.kernels)
        runner, segment = target.runner(cache), Segment(range(pages_for(size)), range(size))
        chances = {}
        for start in product(self.alphabet, repeat=length - 1):
            logits = runner.forward(
                [*self.prompt, *start], [segment], [*range(size - length, size)]
            ).logits
            shares = (logits[:, self.alphabet].double() / temperature).softmax(1).cpu()
            so_far = shares[range(length - 1), [self.alphabet.index(t) for t in start]].prod()
            for token, share in zip(self.alphabet, shares[-1], strict=True):
                chances[*start, token] = float(so_far * share)
        return chances

    def sample(self, engine: Engine, drafter: Drafter, count: int) -> list[Request]:
        """Run requests that are unseeded to the engine, but have the same noise in every run."""
        requests = [engine.request(self.prompt, self.sampling, drafter) for _ in range(count)]
        for seed, request in enumerate(requests):
            request.seed = seed
        return list(engine.run(requests))

    def p_value(self, requests: Sequence[Request]) -> float:
        """The chi-square p-value. The first token comes from the prefill, so it is summed out."""
        seen = Counter(tuple(request.answer[1:]) for request in requests)
        expected: dict[tuple[int, ...], float] = {}
        for answer, chance in self._chances.items():
            expected[answer[1:]] = expected.get(answer[1:], 0) + chance * len(requests)
        if not seen.keys() <= expected.keys():
            return 0.0
        cells = [[0.0, 0.0]]  # rare answers are pooled
        for answer in sorted(expected, key=expected.__getitem__):
            if cells[-1][1] >= _FEWEST_EXPECTED:
                cells.append([0.0, 0.0])
            cells[-1] = [cells[-1][0] + seen[answer], cells[-1][1] + expected[answer]]
        if len(cells) < 2:
            raise ValueError("one answer takes all the probability, so there is nothing to test")
        statistic = sum((found - wanted) ** 2 / wanted for found, wanted in cells)
        halves = torch.tensor([len(cells) - 1, statistic], dtype=torch.float64) / 2
        return float(torch.special.gammaincc(*halves))
