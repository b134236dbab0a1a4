"""Medusa (Cai et al., 2024), after Blockwise Parallel Decoding (Stern et al., 2018).

Independent heads take the target's last hidden state at position t, and head h predicts token
t + 2 + h. Ours score a draft vocabulary, and their tree follows confidence, not a fixed pattern.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Export, Verified
from draftloop.drafters.device.texts import Texts
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.head_loss import HeadInputs
from draftloop.drafters.parts.heads import OutputHead
from draftloop.drafters.parts.tree_policy import State
from draftloop.drafters.parts.vocabulary import Columns
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.kernels.reference import Kernels
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class Head(Block):
    def __init__(self, hidden: int, tokens: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Residual(hidden) for _ in range(layers))
        self.lm_head = nn.Linear(hidden, tokens, bias=False)
        self.logits = Projection(self.lm_head)

    def features(self, x: Tensor) -> Tensor:
        """The input of its LM head."""
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.features(x))


class Residual(Block):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(hidden, hidden)
        self.product = Projection(self.linear)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.silu(self.product(x))


class MedusaHeads(OutputHead):
    """One trained head for each depth, which is all that Medusa has: it needs no backbone."""

    def __init__(self, target: Target, config: "Medusa.Config") -> None:
        super().__init__(target, config.vocab_size)
        sizes = target.shape.hidden, len(self.d2t), config.layers
        self.blocks = nn.ModuleList(Head(*sizes) for _ in range(config.heads))

    def lm_heads(self) -> list[nn.Linear]:
        return [head.lm_head for head in self.modules() if isinstance(head, Head)]

    def first_rows(self, tokens: Tensor) -> Tensor:
        """The target's rows, scaled down: they are sure of token t + 1, which is the wrong one."""
        return self.target.head_weight[tokens] / 8

    def start(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Residual):
                layer.linear.weight.zero_()
                layer.linear.bias.zero_()

    def inputs(self, outputs: Tensor) -> HeadInputs:
        """In training the outputs are each head's `features`, so that no logits are kept."""
        return HeadInputs(outputs, [lm_head.weight for lm_head in self.lm_heads()])

    def score(self, outputs: Tensor, groups: Sequence[tuple[Columns, int]]) -> list[Tensor]:
        """In drafting the outputs are logits already."""
        return list(outputs.split([size for _, size in groups]))


class Medusa(TrainedDrafter):
    class Config(TrainedDrafter.Config):
        heads: int = limited(default=3, gt=0)
        layers: int = limited(default=1, gt=0)  # per head

    kind = "medusa"
    on_device = True
    export = Export("draftloop.registry.portable.medusa", ("vllm",))
    head: MedusaHeads

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config = config or self.Config()
        super().__init__(target, config, depth=config.heads)
        self.head = MedusaHeads(target, config)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return (shape.layers,)

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self._gain = self._gain.to(kernels.dtype)

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        return self._logits(torch.stack([news.taps[-1, 0] for news in verified]))

    def device_roots(self, texts: Texts) -> Tensor:
        return self._logits(texts.last(texts.newest.taps)[:, 0])

    def _logits(self, last: Tensor) -> Tensor:
        hidden = self._hidden(last.to(self.kernels.dtype))
        return torch.stack([head(hidden) for head in self.head.blocks], 1)

    @property
    def layout(self) -> Layout:
        return Layout(self.config.heads)

    def outputs(self, batch: Batch) -> list[Tensor]:
        hidden = self._hidden(batch.taps[:, 0].float())
        return [head.features(hidden) for head in self.head.modules() if isinstance(head, Head)]

    @cached_property
    def _gain(self) -> Tensor:
        """The gain of the target's final norm, copied to the device once."""
        return self.target.final_gain.to(self.target.device)

    def _hidden(self, boundary: Tensor) -> Tensor:
        """The input of the target's LM head. The hidden state is rounded first, as in a sample."""
        x, target = boundary.bfloat16().to(boundary), self.target
        if not target.source.native:  # transformers gives it with the norm applied
            return x
        return F.rms_norm(x, x.shape[1:], self._gain.to(x), target.shape.norm_eps)
