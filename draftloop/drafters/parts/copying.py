"""Trained kinds whose outputs go through a frozen slice of the target's head.

With `copy`, lookup's candidates join the same softmax: a token of the request's text can be
proposed even outside the draft vocabulary, and `copy_head` learns how far to trust a match of each
length.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.vocabulary import Candidates, Columns
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import Learned, Search, Shortlisted
from draftloop.kernels.reference import Kernels
from draftloop.models.blocks import Projection, RMSNorm, Shape
from draftloop.models.target import Target

log = logging.getLogger(__name__)


class Copying(Learned):
    class Config(Learned.Config):
        copy: bool = True
        longest_match: int = limited(default=6, gt=0)

    def __init__(self, target: Target, config: Any, shape: Shape) -> None:
        """`shape` is that of the drafter's own layers."""
        super().__init__(target, config)
        self.shape = shape
        self.shortlist: Callable[..., tuple[np.ndarray, np.ndarray]] | None = None
        self.norm = RMSNorm(shape)
        self.lm_head = nn.Linear(shape.hidden, len(self.d2t), bias=False).requires_grad_(False)
        self.head = Projection(self.lm_head)
        if self.config.copy:
            self.copy_head = nn.Linear(shape.hidden, self.config.longest_match + 1)

    @property
    def embedding(self) -> Tensor:
        """[vocab, hidden]."""
        return self.target.embedding

    @property
    def full_head(self) -> Tensor:
        """[vocab, hidden]."""
        return self.target.head_weight

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.embedding[list(tokens)].to(self.norm.weight)

    def heads(self) -> list[nn.Linear]:
        return [self.lm_head]

    def head_rows(self, tokens: Tensor) -> Tensor:
        return self.full_head[tokens]

    @property
    def extensible(self) -> bool:
        """An imported head may have been trained."""
        return torch.equal(
            self.lm_head.weight.bfloat16().cpu(), self.full_head[self.vocabulary].bfloat16().cpu()
        )

    def start(self, samples: Iterable[Sample]) -> None:
        # A quarter of the target's gain: a drafter that starts out sure learns more slowly.
        if self.shape.hidden == self.target.shape.hidden:
            self.norm.weight.copy_(self.target.final_gain / 4)
        if self.config.copy:
            self.copy_head.weight.zero_()
            self.copy_head.bias.copy_(torch.linspace(1, 5, self.config.longest_match + 1))

    def pack(self, kernels: Kernels) -> None:
        if not kernels.supports(self.shape.sizes):
            kernels = Kernels(kernels.device, kernels.dtype)
        super().pack(kernels)
        if self.config.copy:
            self.copy_head.to(kernels.device, kernels.dtype)
            if kernels.name == "cpu" and self.full_head.dtype == torch.bfloat16:
                self.shortlist = _compiled_shortlist(self.vocabulary, self.full_head.data)

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        if self.shortlist is None:
            yield from super().likeliest(searches, outputs)
            return
        hidden, first = self.norm(outputs), 0
        scored = [x.numpy() for x in (self.head(hidden), hidden, self.copy_head(hidden))]
        for search in searches:
            paths, width = search.paths(), min(search.growth.width, len(self.vocabulary))
            rows = slice(first, first := first + len(paths))
            tokens, shares = self.shortlist(
                [x[rows] for x in scored], search.state.text, paths, width
            )
            yield tokens, torch.from_numpy(shares)

    def columns(self, texts: Iterable[np.ndarray]) -> Columns:
        if not self.config.copy:
            return super().columns(texts)
        return Candidates(list(texts), self.vocabulary, self.config.longest_match, self.d2t.device)

    def score(self, outputs: Tensor, groups: Sequence[tuple[Any, int]]) -> list[Tensor]:
        hidden, sizes = self.norm(outputs), [size for _, size in groups]
        if not self.config.copy:
            return list(self.head(hidden).split(sizes))
        parts = (x.split(sizes) for x in (self.head(hidden), hidden, self.copy_head(hidden)))
        return [
            candidates.favour(candidates.logits(common, own, self.full_head), bonuses)
            for (candidates, _), common, own, bonuses in zip(groups, *parts, strict=True)
        ]


def _compiled_shortlist(vocabulary: np.ndarray, head: Tensor) -> Callable[..., Any] | None:
    """Compiled now, so that no stream waits for it after a swap."""
    try:
        from draftloop.kernels.cpu.shortlist import Shortlist

        shortlist = Shortlist(vocabulary, head)
        scored = [np.zeros((1, size), np.float32) for size in (len(vocabulary), head.shape[1], 2)]
        shortlist(scored, np.zeros(1, np.int64), [[]], 1)
    except Exception as error:
        log.warning("The drafter's tuned head is off: %s", error)
        return None
    return shortlist
