"""Fit the logistic head of the judge or the router."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.engine.relaxed.learned import Head
from draftloop.errors import UserError

_PENALTIES = 10.0, 1.0, 0.1, 0.01, 0.001  # on the squared weights of standardised features
_HELD_OUT = 5  # one prompt in so many
_LEAST = 4  # labels of each kind


class Label(NamedTuple):
    """A model-labelled draft."""

    prompt: int  # its question's key
    features: Tensor  # [hidden]
    harmful: bool  # it changed the final answer


def fit_head(labels: Sequence[Label]) -> tuple[Head, float | None]:
    """The head, and its AUC on held-out prompts. They choose the penalty, and then join the fit."""
    harmful, prompts = sum(x.harmful for x in labels), sorted({x.prompt for x in labels})
    if min(harmful, len(labels) - harmful) < _LEAST or len(prompts) < 2:
        raise UserError(
            f"Of {len(labels)} drafts from {len(prompts)} prompts, {harmful} changed the final "
            f"answer. A head needs at least {_LEAST} of each kind, from several prompts. Give more "
            "prompts, and see that --check suits their answers and that --max-tokens lets them end."
        )
    x = torch.stack([label.features for label in labels]).float()
    y = torch.tensor([float(label.harmful) for label in labels])
    apart = set(prompts[::_HELD_OUT])
    held = torch.tensor([label.prompt in apart for label in labels])
    chances = {penalty: _fitted(x[~held], y[~held], penalty)(x[held]) for penalty in _PENALTIES}
    best = min(chances, key=lambda at: float(F.binary_cross_entropy(chances[at], y[held])))
    return _fitted(x, y, best)._replace(prompts=frozenset(prompts)), _auc(chances[best], y[held])


def _fitted(x: Tensor, y: Tensor, penalty: float) -> Head:
    mean, scale = x.mean(0), x.std(0, correction=0).clamp(min=1e-3)
    standard = (x - mean) / scale
    weight, bias = (torch.zeros(size, requires_grad=True) for size in (x.shape[1], 1))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(standard @ weight + bias, y)
        (loss := loss + penalty * weight.square().sum()).backward()
        return loss

    optimizer.step(closure)
    folded = weight.detach() / scale
    return Head(folded, float(bias.detach() - folded @ mean))


def _auc(chances: Tensor, y: Tensor) -> float | None:
    """How often a harmful draft is given a higher chance than a harmless one."""
    gaps = chances[y == 1][:, None] - chances[y == 0]
    return float(gaps.sign().mean() + 1) / 2 if gaps.numel() else None
