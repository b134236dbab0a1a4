"""Medusa (Cai et al., 2024), after Blockwise Parallel Decoding (Stern et al., 2018).

Independent heads read the target's last hidden state at position t, and head h predicts token
t + 2 + h. Ours score a draft vocabulary, and their tree follows confidence, not a fixed pattern.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Sample, Verified
from draftloop.drafters.parts.vocabulary import Columns
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import Learned, State, rows_at
from draftloop.models.blocks import Block, Projection, Shape
from draftloop.models.target import Target


class Head(Block):
    def __init__(self, hidden: int, tokens: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Residual(hidden) for _ in range(layers))
        self.lm_head = nn.Linear(hidden, tokens, bias=False)
        self.logits = Projection(self.lm_head)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return self.logits(x)


class Residual(Block):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)
        self.product = Projection(self.linear)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.product(x))


class Medusa(Learned):
    class Config(Learned.Config):
        heads: int = limited(default=3, gt=0)
        layers: int = limited(default=1, gt=0)  # per head

    kind = "medusa"
    passes = 1.0

    def __init__(self, target: Target, config: Config | None = None) -> None:
        super().__init__(target, config)
        self.depth, sizes = self.config.heads, (target.shape.hidden, len(self.d2t))
        self.blocks = nn.ModuleList(
            Head(*sizes, self.config.layers) for _ in range(self.config.heads)
        )

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return (shape.layers,)

    def heads(self) -> list[nn.Linear]:
        return [head.lm_head for head in self.modules() if isinstance(head, Head)]

    def head_rows(self, tokens: Tensor) -> Tensor:
        """The target's are sure of token t + 1, which is the wrong one."""
        return super().head_rows(tokens) / 8

    def start(self, samples: Iterable[Sample]) -> None:
        for layer in self.modules():
            if isinstance(layer, Residual):
                layer.linear.weight.zero_()
                layer.linear.bias.zero_()

    def score(self, outputs: Tensor, groups: Sequence[tuple[Columns, int]]) -> list[Tensor]:
        """The outputs are logits already."""
        return list(outputs.split([size for _, size in groups]))

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        last = torch.stack([news.taps[-1, 0] for news in verified])
        hidden = self._hidden(last.to(self.kernels.dtype))
        logits = torch.stack([head(hidden) for head in self.blocks], 1)
        for state, news, own in zip(states, verified, logits, strict=True):
            state.text, state.outputs = np.array(news.text), own

    def outputs(self, samples: Sequence[Sample]) -> list[Tensor]:
        taps = (x.taps[x.prompt_length - 1 :, 0] for x in samples)
        hidden = [self._hidden(x.to(self.d2t.device, torch.float32)) for x in taps]
        return [
            head(torch.cat([x[:n] for x, n in zip(hidden, rows_at(samples, depth), strict=True)]))
            for depth, head in enumerate(self.blocks)
        ]

    def _hidden(self, boundary: Tensor) -> Tensor:
        """What the target's head reads. It is rounded first, as in a sample."""
        x, target = boundary.bfloat16().to(boundary), self.target
        if not target.source.native:  # transformers gives it with the norm applied
            return x
        return F.rms_norm(x, x.shape[1:], target.final_gain.to(x), target.shape.norm_eps)
