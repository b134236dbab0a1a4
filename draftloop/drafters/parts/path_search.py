"""The CPU's fast path for a drafter with a `PathCell`: each tree comes from one compiled call."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.parts.corrections import EPS
from draftloop.drafters.parts.tree_policy import TYPICAL_BEST_CHILD, State
from draftloop.drafters.tree import Budget, Tree
from draftloop.kernels.reference import Kernels

log = logging.getLogger(__name__)
_NODE_COST = 0.2  # of an expansion here, as a share of the drafter pass that `min_gain` is for


class PathSearch:
    def __init__(self, drafter: Any, kernels: Kernels) -> None:
        """It reads the drafter's weights, and so must be made before those are packed."""
        from draftloop.kernels.cpu import path_search, pointwise

        cell, head, norm, mlp = drafter.path, drafter.head, drafter.head.norm, drafter.path.mlp
        added = norm.code_proj.weight.data
        matrices = (
            torch.cat([cell.token_proj.weight, cell.parent_proj.weight], 1),
            torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            mlp.down_proj.weight,
            # bfloat16 would round this product, which the reference never forms.
            torch.cat([head.lm_head.weight @ added, added, norm.gate_proj.weight]).half(),
        )
        self._matrices: list[Any] = [kernels.for_drafter().pack(x.detach()) for x in matrices]
        columns = np.full(len(head.t2d), -1, np.int32)
        columns[head.vocabulary] = np.arange(len(head.vocabulary))
        copy = head.copy_head.parameters() if head.longest_match else (added[:0], added[:0, 0])
        copy_weight, copy_bias = (x.detach() for x in copy)
        fields: tuple[Any, ...] = (
            *(x.address for x in self._matrices),
            *(x.weight.detach().numpy() for x in (cell.mlp_norm, cell.code_norm)),
            cell.mlp_norm.eps,
            EPS,
            *map(_bits, (drafter.embed.table(), head.table())),
            head.vocabulary,
            columns,
            _bits(copy_weight.bfloat16()),
            np.array(copy_bias.tolist(), np.float32),
        )
        self._weights = path_search.Weights(*fields)
        self._search, self._norm = path_search.search, pointwise.rms_norm
        self._gain, self._logits = norm.weight.detach().numpy(), head.logits
        rows = (np.zeros((1, n), np.float32) for n in (len(head.d2t), len(added), sum(added.shape)))
        self._search(self._weights, *rows, np.zeros(1, np.int64), 1, 1, 1, 0.0, 1.0, 0.0)

    def __call__(self, drafter: Any, state: State, budget: Budget) -> Tree:
        if not budget.nodes:
            return Tree()
        slots, policy = state.outputs.numpy(), drafter.tree_policy
        normed = self._norm(slots[:, : len(self._gain)].copy(), self._gain, self._weights.eps)
        arrays = self._logits(torch.from_numpy(normed)).numpy(), normed, slots
        sizes = budget.nodes, min(budget.children, len(self._weights.vocabulary)), policy.depth
        worth = float(budget.floor), TYPICAL_BEST_CHILD, _NODE_COST * policy.min_gain
        tokens, parents, chances = self._search(self._weights, *arrays, state.text, *sizes, *worth)
        found = np.count_nonzero(chances >= 0)
        return Tree(tokens[:found].tolist(), parents[:found].tolist(), chances[:found].tolist())


def _bits(bfloats: Tensor) -> np.ndarray:
    return bfloats.detach().contiguous().view(torch.uint16).numpy()


def compiled_search(drafter: Any, kernels: Kernels) -> PathSearch | None:
    """The search, compiled now so that no stream waits for it, or None where it cannot run."""
    tables = drafter.embed.table(), drafter.head.table()
    if kernels.name != "cpu" or any(x.dtype != torch.bfloat16 for x in tables):
        return None
    try:
        return PathSearch(drafter, kernels) if kernels.supports(drafter.shape.sizes) else None
    except Exception as error:
        log.warning("The drafter's compiled search is off: %s", error)
        return None
