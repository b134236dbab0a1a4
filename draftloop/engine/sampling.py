"""Draw the target's next token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.engine.request import Request, Sampling

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


def sample(logits: Tensor, requests: Sequence[Request]) -> list[int]:
    """One token per row of [requests, vocab].

    The noise depends on the request's seed and position alone, so its text is the same under
    any drafter and in any batch.
    """
    tokens = logits.max(-1).indices
    for row, request in enumerate(requests):
        if request.sampling.temperature >= _GREEDY_BELOW:
            cumulative = weights(logits[row], request.sampling).cumsum(0)
            noise = np.random.default_rng([request.seed, len(request.text)]).random()
            tokens[row] = torch.searchsorted(cumulative, (1 - noise) * cumulative[-1])
    return tokens.tolist()


def weights(logits: Tensor, sampling: Sampling) -> Tensor:
    """Unnormalised probabilities after temperature, then top-k, then top-p. Ties stay together."""
    chances = (logits.double() / sampling.temperature).softmax(0)
    if 0 < sampling.top_k < len(chances):
        chances = chances * (chances >= chances.topk(sampling.top_k).values[-1])
    if sampling.top_p < 1:
        ranked = chances.sort(descending=True).values
        cumulative = ranked.cumsum(0)
        last = torch.searchsorted(cumulative, sampling.top_p * cumulative[-1])
        chances = chances * (chances >= ranked[last])
    return chances
