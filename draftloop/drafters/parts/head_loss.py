"""An LM head and its loss as one operation, which holds one chunk's logits for one depth at a time.

Each piece's gradient is taken while its logits are at hand, so the backward pass neither keeps
them nor computes them again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.parts.batch import Batch, Chunk
from draftloop.drafters.parts.losses import LOSSES, Distance, LossName, Teacher
from draftloop.drafters.parts.vocabulary import IMPOSSIBLE
from draftloop.models.target import Target


class Objective(NamedTuple):
    loss: LossName
    temperature: float  # the teacher's
    focus: float  # as in `Drafter.forward`
    plain: float = 0.0  # in a head that copies, the weight of the same loss with no copying


class HeadInputs(NamedTuple):
    """What a head's logits are made of."""

    hidden: Tensor  # [depths, rows, hidden]
    weights: Sequence[Tensor]  # [draft vocabulary, hidden]: a frozen one, or one for each depth
    bonuses: Tensor | None = None  # [depths, rows, levels], if it copies
    table: Tensor | None = None  # the full LM head, which scores the other tokens that it copies


class ChunkHead:
    """The head over one chunk's tokens, with products in `dtype` and logits in float32."""

    def __init__(self, chunk: Chunk, size: int, table: Tensor | None, dtype: torch.dtype) -> None:
        """`size` is the draft vocabulary's."""
        self._tokens, self._size, self._dtype = chunk.tokens, size, dtype
        self._extra: Tensor | None = None
        if table is not None and chunk.columns is not None and chunk.levels is not None:
            self._extra = table[chunk.tokens[size:]].to(dtype)
            self._columns, self._levels = chunk.columns, chunk.levels.long()
            self._barrier = IMPOSSIBLE * ((chunk.levels == 0) & (chunk.columns >= size))

    def teacher(self, target: Target, hidden: Tensor, temperature: float) -> Teacher:
        """The target's distribution over the tokens that each row can propose."""
        logits = target.logits(hidden, self._tokens).float()
        if self._extra is not None:
            logits.index_add_(1, self._columns, self._barrier)
        return Teacher.of(logits.div_(temperature))

    def logits(self, common: Tensor, hidden: Tensor, bonuses: Tensor | None) -> Tensor:
        """The logits of all its tokens, given the `common` ones, of the draft vocabulary."""
        if self._extra is None or bonuses is None:
            return common.float()
        logits = hidden.new_empty(len(hidden), len(self._tokens), dtype=torch.float32)
        logits[:, : self._size] = common
        logits[:, self._size :] = F.linear(hidden, self._extra)
        added = F.pad(bonuses.float(), (1, 0)).gather(1, self._levels)
        return logits.index_add_(1, self._columns, added.add_(self._barrier))

    def by_hidden(self, slope: Tensor, weight: Tensor) -> Tensor:
        """The gradient by the hidden rows, given that by the logits."""
        common, extra = slope.to(self._dtype).tensor_split([self._size], 1)
        found = common @ weight
        return found if self._extra is None else found.addmm_(extra, self._extra)

    def by_bonuses(self, slope: Tensor, levels: int) -> Tensor:
        """The gradient by each level's bonus, given that by the logits."""
        seen = slope.index_select(1, self._columns)
        return slope.new_zeros(len(slope), 1 + levels).scatter_add_(1, self._levels, seen)[:, 1:]


def head_loss(
    inputs: HeadInputs, batch: Batch, target: Target, objective: Objective
) -> tuple[Tensor, Tensor, Tensor]:
    """Each depth's sum of the rows' losses, each times its share.

    Also returns those shares, and whether each row's best draft is right: both [depths, rows].
    """
    hidden, weights, bonuses, table = inputs
    if batch.chunks[0].columns is None:  # nothing may be copied
        bonuses = None
    return _HeadLoss.apply(batch, target, objective, table, hidden, bonuses, *weights)


def product_type(x: Tensor) -> torch.dtype:
    kind = x.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast else x.dtype


class _Piece(NamedTuple):
    """One chunk at one depth."""

    depth: int
    rows: slice
    head: ChunkHead
    right: Tensor
    distance: Distance
    plain: Distance | None  # of the draft vocabulary alone, with no bonuses, and weighted


def _pieces(
    inputs: HeadInputs, batch: Batch, target: Target, objective: Objective
) -> Iterator[_Piece]:
    (hidden, weights, bonuses, table), loss = inputs, LOSSES[objective.loss]
    for chunk in batch.chunks:
        head, rows = ChunkHead(chunk, len(weights[0]), table, hidden.dtype), chunk.rows
        teacher = head.teacher(target, batch.hidden[rows], objective.temperature)
        both = objective.plain and bonuses is not None
        narrowed = Teacher.of(teacher.logs[:, : len(weights[0])]) if both else None
        # A row counts as far as the draft vocabulary holds its token.
        within = teacher.chances[:, : len(weights[0])].sum(1) * objective.plain
        for depth, weight in enumerate(weights):
            own = None if bonuses is None else bonuses[depth, rows]
            common = F.linear(hidden[depth, rows], weight)
            draft = head.logits(common, hidden[depth, rows], own).log_softmax(1)
            right = draft.max(1).indices == teacher.best
            plain = None
            if narrowed:
                value, slope, _ = loss(common.log_softmax(1, dtype=torch.float32), narrowed)
                plain = Distance(value * within, slope.mul_(within[:, None]))
            yield _Piece(depth, rows, head, right, loss(draft, teacher), plain)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        batch: Batch,
        target: Target,
        objective: Objective,
        table: Tensor | None,
        hidden: Tensor,
        bonuses: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype, counted = product_type(hidden), batch.counted.float()
        matrices = [x.to(dtype) for x in weights] * (len(hidden) // len(weights))
        inputs = HeadInputs(hidden.to(dtype), matrices, bonuses, table)
        by_weights = [torch.zeros_like(x) for x in weights if x.requires_grad]
        by_hidden = torch.empty_like(hidden)
        by_bonuses = None if bonuses is None else torch.empty_like(bonuses)
        values, rewards, shares, hits = (torch.zeros_like(counted) for _ in range(4))

        def add_to_weights(depth: int, rows: slice, slope: Tensor, gains: Tensor) -> None:
            scaled = hidden[depth, rows] * gains[depth, rows, None]
            _add_product(by_weights[depth], slope.to(dtype).T, scaled.to(dtype))

        standardised = False
        for depth, rows, head, right, distance, plain in _pieces(inputs, batch, target, objective):
            at = depth, rows
            values[at], hits[at] = distance.value, counted[at] * right
            shares[at] = counted[at] - objective.focus * hits[at]
            if by_bonuses is not None:
                by_bonuses[at] = head.by_bonuses(distance.slope, by_bonuses.shape[2])
            if plain:
                values[at] += plain.value
                distance.slope[:, : plain.slope.shape[1]] += plain.slope
            by_hidden[at] = head.by_hidden(distance.slope, matrices[depth])
            if distance.reward is not None:
                rewards[at], standardised = distance.reward, True
            elif by_weights:
                add_to_weights(depth, rows, distance.slope, shares)

        gains = shares / _deviations(rewards, batch) if standardised else shares
        if standardised and by_weights:  # a row's gain was not known while its logits were at hand
            for depth, rows, _, _, distance, _ in _pieces(inputs, batch, target, objective):
                add_to_weights(depth, rows, distance.slope, gains)
        ctx.save_for_backward(gains, by_hidden, by_bonuses, *by_weights)
        ctx.frozen = len(weights) - len(by_weights)
        ctx.mark_non_differentiable(shares, hits)
        return (values * shares).sum(1), shares, hits

    @staticmethod
    def backward(ctx: Any, by_sums: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gains, by_hidden, by_bonuses, *by_weights = ctx.saved_tensors
        by_row = (by_sums[:, None] * gains)[:, :, None]
        return (
            *[None] * 4,
            by_hidden * by_row,
            None if by_bonuses is None else by_bonuses * by_row,
            *(x * by_sums[depth] for depth, x in enumerate(by_weights)),
            *[None] * ctx.frozen,
        )


def _deviations(rewards: Tensor, batch: Batch) -> Tensor:
    """[depths, rows]: the deviation, over each row's sample, of a reward that is 0 or 1."""
    terms = torch.stack([rewards * batch.counted, batch.counted.float()])
    total, rows = torch.zeros_like(terms).index_add_(2, batch.firsts, terms)[:, :, batch.firsts]
    mean = total / rows.clamp(min=1)
    return (mean * (1 - mean)).clamp(min=1e-4).sqrt()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
