"""Rotary position embeddings."""

from typing import NamedTuple

import torch


class Rotary(NamedTuple):
    """What determines a rotary table. Layers with equal settings share one table."""

    head_dim: int
    theta: float
    frequencies: tuple[float, ...] = ()  # in place of theta's, if they are scaled
    gain: float = 1.0

    def table(self, positions: int) -> torch.Tensor:
        """[positions, head_dim]: each position's cosines, then its sines."""
        steps = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        scaled = self.frequencies
        frequencies = torch.tensor(scaled) if scaled else 1.0 / self.theta**steps
        angles = torch.outer(torch.arange(positions).float(), frequencies)
        return torch.cat([angles.cos(), angles.sin()], -1) * self.gain
