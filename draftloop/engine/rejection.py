"""Recursive rejection sampling, over siblings drawn without replacement.

One sibling is the rule of Leviathan et al. (2023) and Chen et al. (2023). Several are SpecTr's
problem (Sun et al., 2023), solved here as in Recursive Speculative Decoding (Jeon et al., 2024).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.tree import Proposal


def judge(
    weights: Tensor, proposal: Proposal, drafts: Sequence[int], noise: np.random.Generator
) -> None:
    """Turn the target's `weights`, [vocab], into those that its token must now be drawn from.

    An accepted draft gets them all. Only the proposal's tokens can lose weight to a rejection, so
    the rest of the vocabulary stays on the device, as one sum.
    """
    support = torch.as_tensor(proposal.tokens, device=weights.device)
    values = torch.cat([weights[support], weights.sum()[None]]).cpu().numpy()
    target, rest = values[:-1], max(0.0, values[-1] - values[:-1].sum())
    offered = proposal.chances.copy()
    for token in drafts:
        at = int((proposal.tokens == token).argmax())
        expected = offered / offered.sum() * (target.sum() + rest)
        if noise.random() * expected[at] < target[at]:
            weights.zero_()[token] = 1
            return
        target, offered[at] = residual(target, expected), 0
    weights[support] = torch.as_tensor(target, device=weights.device)


def residual(target: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The target's weight that accepting drafts does not give out."""
    return np.maximum(target - expected, 0)
