"""The gated MLP (SwiGLU), added to the residual stream."""

from torch import Tensor, nn

from draftloop.models.layers.block import Block, Projection


class FeedForward(Block):
    def __init__(self, hidden: int, intermediate: int, bias: bool = False) -> None:
        super().__init__()
        self.sizes = (intermediate,)
        self.gate_proj = nn.Linear(hidden, intermediate, bias)
        self.up_proj = nn.Linear(hidden, intermediate, bias)
        self.down_proj = nn.Linear(intermediate, hidden, bias)
        self.gate_up = Projection(self.gate_proj, self.up_proj)
        self.down = Projection(self.down_proj)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.kernels.swiglu(self.gate_up(x)), residual)
