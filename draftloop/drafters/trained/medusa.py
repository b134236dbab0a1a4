"""Medusa (Cai et al., 2024), after Blockwise Parallel Decoding (Stern et al., 2018).

Independent heads take the target's last hidden state at position t, and head h predicts token
t + 2 + h. Ours score a draft vocabulary, and their tree follows confidence, not a fixed pattern.

`adapter` and `attention_layers` follow Amphista (Li et al., 2024). The heads then see token t + 1,
and attend to each other. Our adapter is one MLP, where the paper has two decoder layers, and only
their own layers tell the heads apart. `ngram` rescores the drafts, as `parts/rescoring.py` says.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Export, Origin, Sample, Verified
from draftloop.drafters.device.texts import Texts
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.head_layers import AttentionAmongHeads, Residual, TokenMlp
from draftloop.drafters.parts.head_loss import HeadInputs
from draftloop.drafters.parts.heads import OutputHead
from draftloop.drafters.parts.inputs import TokenInput
from draftloop.drafters.parts.rescoring import NgramModel, RoutedState
from draftloop.drafters.parts.tree_policy import Search, Shortlisted, State
from draftloop.drafters.parts.vocabulary import Columns
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.errors import UserError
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


class MedusaHeads(OutputHead):
    """One trained head for each depth, which is all that Medusa has: it needs no backbone."""

    def __init__(self, target: Target, config: "Medusa.Config") -> None:
        super().__init__(target, config.vocab_size)
        sizes = target.shape.hidden, len(self.d2t), config.layers
        self.blocks: Any = nn.ModuleList(Head(*sizes) for _ in range(config.heads))
        self.ngrams: NgramModel | None = None
        if config.ngram:
            self.ngrams = NgramModel(target, NgramModel.Config(longest_match=config.ngram - 1))

    def lm_heads(self) -> list[nn.Linear]:
        return [head.lm_head for head in self.blocks]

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

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        if self.ngrams:
            outputs = outputs + self.ngrams.bonuses(searches, self.vocabulary).to(outputs.device)
        return super().likeliest(searches, outputs)


class Medusa(TrainedDrafter):
    class Config(TrainedDrafter.Config):
        heads: int = limited(default=3, gt=0)
        layers: int = limited(default=1, gt=0)  # per head
        adapter: bool = False  # it joins the newest token to the hidden state
        attention_layers: int = limited(default=0, ge=0)  # among the heads
        ngram: int = limited(default=0, ge=0)  # the longest n-grams that rescore drafts; 0: none

    kind = "medusa"
    export = Export("draftloop.registry.portable.medusa", ("vllm",))
    head: MedusaHeads

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config = config or self.Config()
        shape = target.shape.plain(0, target.shape.hidden)
        layered = config.adapter or config.attention_layers
        super().__init__(target, config, shape if layered else None, config.heads)
        self.head, self.on_device = MedusaHeads(target, config), not config.ngram
        if config.adapter:
            self.embed, self.adapter = TokenInput(target), TokenMlp(shape, 1)
        layers = (AttentionAmongHeads(shape) for _ in range(config.attention_layers))
        self.encoder: Any = nn.ModuleList(layers)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        if config.ngram == 1:
            raise UserError("ngram: one token has no context. Give 2 or more, or 0 for none.")
        return (shape.layers,)

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        for layer in self.encoder:  # so that it begins by changing nothing
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self._gain = self._gain.to(kernels.dtype)

    def new_state(self, origin: Origin) -> State:
        return RoutedState(origin=origin)

    @property
    def remembers(self) -> bool:
        return bool(self.head.ngrams)

    def remember(self, origin: Origin, answer: list[int], state: State | None) -> None:
        if self.head.ngrams:
            self.head.ngrams.remember(origin, answer, None)

    def forget(self, selected: Callable[[Origin], bool]) -> None:
        if self.head.ngrams:
            self.head.ngrams.forget(selected)

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        last = torch.stack([news.taps[-1, 0] for news in verified])
        return self._logits(last, [news.text[-1] for news in verified])

    def device_roots(self, texts: Texts) -> Tensor:
        return self._logits(texts.last(texts.newest.taps)[:, 0], texts.roots)

    def _logits(self, last: Tensor, tokens: Sequence[int] | Tensor) -> Tensor:
        features = self._features(last.to(self.kernels.dtype), tokens)
        pairs = zip(self.head.blocks, features, strict=True)
        return torch.stack([head.logits(x) for head, x in pairs], 1)

    def _features(self, last: Tensor, tokens: Sequence[int] | Tensor) -> list[Tensor]:
        """The input of each LM head, from the last hidden states and the tokens after them."""
        hidden = self._hidden(last)
        if self.config.adapter:
            hidden = hidden + self.adapter(hidden, self.embed(tokens))
        features = [head.features(hidden) for head in self.head.blocks]
        for layer in self.encoder:
            features = [x.contiguous() for x in layer.mix(torch.stack(features, 1)).unbind(1)]
        return features

    @property
    def layout(self) -> Layout:
        return Layout(self.config.heads)

    def outputs(self, batch: Batch) -> list[Tensor]:
        return self._features(batch.taps[:, 0].float(), batch.paths[0])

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
