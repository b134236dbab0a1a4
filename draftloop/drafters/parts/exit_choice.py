"""Chooses an exit layer from each exit's recent acceptance, as DEL does (Zarch et al., 2025)."""

from collections.abc import Sequence

import numpy as np

_DECAY = 0.98  # of a token's evidence, with each later token
_PRIOR_TOKENS, _PRIOR_RATE = 8, 0.6  # every exit starts equal, so the cheapest is tried first
_LENGTHS = np.arange(1, 9)[:, None]  # of the chains that are compared


def pass_cost(exit_layer: int) -> int:
    """How many layers a drafter pass runs, with the adapter."""
    return exit_layer + 1


class ExitChoice:
    """One request's evidence. It is never shared with another."""

    def __init__(self, exits: Sequence[int], layers: int) -> None:
        """`layers` is the target's depth."""
        costs = np.array([pass_cost(layer) for layer in exits])
        self._step_costs = layers + _LENGTHS * costs  # [lengths, exits]
        self._hits, self._tokens = np.zeros(len(exits)), 0.0

    def add(self, right: np.ndarray) -> None:
        """right: [tokens, exits], whether each exit's best draft would have been accepted."""
        for row in right:
            self._hits, self._tokens = _DECAY * self._hits + row, _DECAY * self._tokens + 1

    def best(self) -> int:
        """The index of the exit with the most expected tokens per layer, at its best length."""
        rates = (self._hits + _PRIOR_TOKENS * _PRIOR_RATE) / (self._tokens + _PRIOR_TOKENS)
        tokens = 1 + (rates**_LENGTHS).cumsum(0)
        return int((tokens / self._step_costs).max(0).argmax())
