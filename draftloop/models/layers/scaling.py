"""What some architectures do to the embeddings before their layers, and to the logits after."""

from typing import NamedTuple

from torch import Tensor

from draftloop.kernels.reference import Matrix


class Scaling(NamedTuple):
    embedding: float = 1.0
    logits: float = 1.0
    soft_cap: float = 0.0  # the bound on a logit's size, or 0 for none

    def on_logits(self, logits: Tensor) -> Tensor:
        logits = logits if self.logits == 1 else logits * self.logits
        return (logits / self.soft_cap).tanh() * self.soft_cap if self.soft_cap else logits

    def head(self, matrix: Matrix) -> Matrix:
        """`matrix`, followed by `on_logits`."""
        if self.logits == 1 and not self.soft_cap:
            return matrix
        return lambda x, add=None: self.on_logits(matrix(x, add))
