"""Output heads, which turn a drafter's outputs into logits over its draft vocabulary."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from draftloop.drafters.parts.batch import Batch
from draftloop.drafters.parts.head_loss import HeadInputs, Objective, head_loss
from draftloop.drafters.parts.tree_policy import Search, Shortlisted
from draftloop.drafters.parts.vocabulary import Candidates, Columns
from draftloop.drafters.settings import Settings, limited
from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

log = logging.getLogger(__name__)


class CopyOptions(Settings):
    copy: bool = True
    longest_match: int = limited(default=6, gt=0)


class OutputHead(Block):
    """A draft vocabulary, and the interface for scoring it."""

    d2t: Tensor  # for each draft id, what to add to get the target's id
    t2d: Tensor  # for each of the target's ids, whether it is in the draft vocabulary
    longest_match = 0  # above 0 in a head that copies

    def __init__(self, target: Target, size: int) -> None:
        super().__init__()
        self.target, self.vocabulary = target, np.arange(min(size, target.shape.vocab))
        self.register_buffer("d2t", torch.zeros(len(self.vocabulary), dtype=torch.int64))
        self.register_buffer("t2d", torch.arange(target.shape.vocab) < len(self.vocabulary))

    def start(self) -> None:
        """Set the first weights, apart from those that `set_vocabulary` sets."""

    def lm_heads(self) -> list[nn.Linear]:
        """The layers that have a row for each token of the draft vocabulary."""
        raise NotImplementedError

    def first_rows(self, tokens: Tensor) -> Tensor:
        """The rows that `lm_heads` start with for these tokens."""
        raise NotImplementedError

    @property
    def extensible(self) -> bool:
        """Whether new rows from `first_rows` would suit the ones that it has."""
        return True

    def set_vocabulary(self, tokens: Tensor) -> None:
        self.vocabulary = tokens.numpy()
        self.d2t.copy_(tokens - torch.arange(len(tokens)))
        self.t2d.zero_()[tokens] = True
        for lm_head in self.lm_heads():
            lm_head.weight.copy_(self.first_rows(tokens))

    def inputs(self, outputs: Tensor) -> HeadInputs:
        """What training makes the logits from. outputs: [depths, rows, hidden]."""
        raise NotImplementedError

    def forward(self, outputs: Tensor, batch: Batch, objective: Objective) -> tuple[Tensor, ...]:
        """The `head_loss` of these outputs. It reads the weights of `lm_heads` directly."""
        return head_loss(self.inputs(outputs), batch, self.target, objective)

    def columns(self, texts: Iterable[np.ndarray]) -> Columns:
        """The tokens that may be drafted after each of one request's `texts`."""
        return Columns(self.vocabulary)

    def score(self, outputs: Tensor, groups: Sequence[tuple[Any, int]]) -> list[Tensor]:
        """Logits for each group. A group is its `Columns`, and how many of their last rows."""
        raise NotImplementedError

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        """For each search, the likeliest children of its frontier."""
        groups = []
        for search in searches:
            texts = (np.append(search.state.text, np.array(p, int)) for p in search.paths())
            groups.append((self.columns(texts), len(search.growth.frontier)))
        scores = self.score(outputs, groups)
        for search, (columns, _), logits in zip(searches, groups, scores, strict=True):
            shares, at = logits.float().softmax(1).topk(min(search.growth.width, len(self.d2t)))
            yield columns.tokens[at.tolist()], shares


class FrozenHead(OutputHead):
    """A final norm, and a frozen slice of a full LM head.

    The full head is the target's, unless `table` gives another or `own_head` is set.
    """

    own_head: Tensor | None

    def __init__(
        self, target: Target, config: Any, shape: Shape, table: Callable[[], Tensor] | None
    ) -> None:
        super().__init__(target, config.vocab_size)
        self._table = table or (lambda: target.head_weight)
        self.norm = RMSNorm(shape)
        self.lm_head = nn.Linear(shape.hidden, len(self.d2t), bias=False).requires_grad_(False)
        self.logits = Projection(self.lm_head)
        self.register_buffer("own_head", None)

    def table(self) -> Tensor:
        """The full LM head: [vocab, hidden]."""
        return self._table() if self.own_head is None else self.own_head

    def start(self) -> None:
        # A quarter of the target's gain: a drafter that starts out sure learns more slowly.
        if self.lm_head.in_features == self.target.shape.hidden:
            self.norm.weight.copy_(self.target.final_gain * self.target.source.scaling.logits / 4)

    def lm_heads(self) -> list[nn.Linear]:
        return [self.lm_head]

    def first_rows(self, tokens: Tensor) -> Tensor:
        if (width := self.lm_head.in_features) != self.table().shape[1]:
            return torch.zeros(len(tokens), width)  # an import, which brings its own rows
        return self.table()[tokens]

    @property
    def extensible(self) -> bool:
        """False for an imported head that was trained, and so is no slice of the full one."""
        sliced = self.table()[self.vocabulary]
        return torch.equal(self.lm_head.weight.bfloat16().cpu(), sliced.bfloat16().cpu())

    def inputs(self, outputs: Tensor) -> HeadInputs:
        return HeadInputs(self.norm(outputs), [self.lm_head.weight])

    def score(self, outputs: Tensor, groups: Sequence[tuple[Any, int]]) -> list[Tensor]:
        return list(self.logits(self.norm(outputs)).split([size for _, size in groups]))


class CopyHead(FrozenHead):
    """A frozen head whose softmax also has prompt lookup's candidates.

    So a token of the request's text can be drafted even outside the draft vocabulary. `copy_head`
    learns how far to trust a match of each length.
    """

    def __init__(
        self, target: Target, config: Any, shape: Shape, table: Callable[[], Tensor] | None
    ) -> None:
        super().__init__(target, config, shape, table)
        self.longest_match = config.longest_match
        self.copy_head = nn.Linear(shape.hidden, self.longest_match + 1)
        self.shortlist: Callable[..., tuple[np.ndarray, np.ndarray]] | None = None

    def start(self) -> None:
        super().start()
        self.copy_head.weight.zero_()
        self.copy_head.bias.copy_(torch.linspace(1, 5, self.longest_match + 1))

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self.copy_head.to(kernels.device, kernels.dtype)
        if kernels.name == "cpu" and self.table().dtype == torch.bfloat16:
            self.shortlist = _compiled_shortlist(self.vocabulary, self.table().data)

    def inputs(self, outputs: Tensor) -> HeadInputs:
        plain = super().inputs(outputs)
        return plain._replace(bonuses=self.copy_head(plain.hidden), table=self.table())

    def columns(self, texts: Iterable[np.ndarray]) -> Columns:
        return Candidates(list(texts), self.vocabulary, self.longest_match, self.d2t.device)

    def score(self, outputs: Tensor, groups: Sequence[tuple[Any, int]]) -> list[Tensor]:
        hidden, sizes = self.norm(outputs), [size for _, size in groups]
        parts = (x.split(sizes) for x in (self.logits(hidden), hidden, self.copy_head(hidden)))
        return [
            candidates.favour(candidates.logits(common, own, self.table()), bonuses)
            for (candidates, _), common, own, bonuses in zip(groups, *parts, strict=True)
        ]

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        if self.shortlist is None:
            yield from super().likeliest(searches, outputs)
            return
        hidden, first = self.norm(outputs), 0
        scored = [x.numpy() for x in (self.logits(hidden), hidden, self.copy_head(hidden))]
        for search in searches:
            paths, width = search.paths(), min(search.growth.width, len(self.vocabulary))
            rows = slice(first, first := first + len(paths))
            tokens, shares = self.shortlist(
                [x[rows] for x in scored], search.state.text, paths, width
            )
            yield tokens, torch.from_numpy(shares)


def frozen_head(
    target: Target, config: Any, shape: Shape, table: Callable[[], Tensor] | None = None
) -> FrozenHead:
    """A frozen head, which copies if the `CopyOptions` in `config` say so."""
    return (CopyHead if config.copy else FrozenHead)(target, config, shape, table)


def _compiled_shortlist(vocabulary: np.ndarray, head: Tensor) -> Callable[..., Any] | None:
    """The CPU kernel for `likeliest`, compiled now so that no stream waits for it after a swap."""
    try:
        from draftloop.kernels.cpu.shortlist import Shortlist

        shortlist = Shortlist(vocabulary, head)
        scored = [np.zeros((1, size), np.float32) for size in (len(vocabulary), head.shape[1], 2)]
        shortlist(scored, np.zeros(1, np.int64), [[]], 1)
    except Exception as error:
        log.warning("The drafter's tuned head is off: %s", error)
        return None
    return shortlist
