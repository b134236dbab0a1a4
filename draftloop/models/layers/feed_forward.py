"""The gated MLP (SwiGLU, or with `gelu` GeGLU), added to the residual stream."""

from torch import Tensor, nn

from draftloop.models.layers.block import Block, Projection


class FeedForward(Block):
    def __init__(
        self, hidden: int, intermediate: int, bias: bool = False, gelu: bool = False
    ) -> None:
        super().__init__()
        self.sizes, self.gelu = (intermediate,), gelu
        self.gate_proj = nn.Linear(hidden, intermediate, bias)
        self.up_proj = nn.Linear(hidden, intermediate, bias)
        self.down_proj = nn.Linear(intermediate, hidden, bias)
        self.gate_up = Projection(self.gate_proj, self.up_proj)
        self.down = Projection(self.down_proj)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        activate = self.kernels.geglu if self.gelu else self.kernels.swiglu
        return self.down(activate(self.gate_up(x)), residual)
