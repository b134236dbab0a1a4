"""How a loss becomes new weights: in one process, or in several under DDP."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from draftloop.config import TrainingConfig
from draftloop.drafters.base import Drafter, Loss
from draftloop.train.precision import mixed_precision
from draftloop.train.shampoo import Shampoo

CLIP = 1.0  # the gradient's greatest norm
_SMALLEST_MATRIX = 16  # AdamW takes parameters that are thinner


def adamw(weights: list[Tensor]) -> torch.optim.AdamW:
    """AdamW with no learning rate of its own, since each step sets one."""
    return torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0)


def rank_and_size() -> tuple[int, int]:
    """This worker's rank, and how many there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): value for k, value in tensors.items() if k.startswith(prefix)}


class MixedPrecision(nn.Module):
    """A drafter's loss in mixed precision. DeepSpeed would switch off an autocast outside it."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__()
        self.drafter = drafter

    def forward(self, batch: Any, focus: float) -> Loss:
        target = self.drafter.target
        with mixed_precision(target.device, target.shape.hidden):
            return self.drafter(batch, focus)


class Stepper:
    """Updates the weights, with all of them and all the optimiser's state on every worker."""

    sharded = False

    def __init__(self, drafter: Drafter, config: TrainingConfig) -> None:
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for weight in drafter.parameters():
            if weight.requires_grad:
                wide = weight.dim() == 2 and min(weight.shape) >= _SMALLEST_MATRIX
                (matrices if wide and config.optimizer != "adamw" else others).append(weight)
        self._optimizers: list[torch.optim.Optimizer] = [adamw(others)]
        if matrices:
            hidden = drafter.target.shape.hidden
            self._optimizers.insert(0, Shampoo(matrices, config.rate_for(hidden), hidden))
        self._drafter = drafter
        self.model: nn.Module = MixedPrecision(drafter)
        if rank_and_size()[1] > 1:
            self.model = nn.parallel.DistributedDataParallel(self.model)

    def update(self, loss: Tensor, rate: float) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self._drafter.parameters(), CLIP)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()

    def whole(self) -> AbstractContextManager[object]:
        """A context in which the drafter has all its weights. Every worker must enter it."""
        return nullcontext()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{weight}/{name}": value
            for index, optimizer in enumerate(self._optimizers)
            for weight, state in optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for index, optimizer in enumerate(self._optimizers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in under(f"{index}/", tensors).items():
                weight, name = key.split("/")
                state[int(weight)][name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
