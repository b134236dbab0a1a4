"""Parallel Prompt Decoding (Chen et al., 2024), after PaSS (Monea et al., 2023).

With `transfer_layers` at 0, a few learned *prompt tokens* follow the likely nodes of a tree through
the target's verifying pass. Those below the last accepted node stand in for the text to come, so
their outputs are the next step's drafts. Ours has one embedding for each prompt token, and the head
that `CopyHead` describes. Drafts and prompt tokens share the budget by this step's chances, not in
a tree that was chosen in advance.

By default it is Hidden Transfer (Wu et al., 2024): a linear map makes the stand-ins from the
target's hidden state, and they go through only its last layers. Ours makes them all at one layer,
and after the verifying pass: so only for the node that was accepted, and from the newest token too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Origin, Sample, Verified
from draftloop.drafters.parts import tree_policy
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.heads import CopyOptions, frozen_head
from draftloop.drafters.parts.inputs import TokenInput
from draftloop.drafters.parts.target_layers import FrozenLayers, need_plain_attention
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.tree import ROOT, Budget, Tree
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.layers.block import Block, Projection
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

_GAIN, _FADE = 0.7, 0.4  # tokens that the first prompt token adds to the next step, and each later
_DRAFT_SHARES = 0.35, 0.5, 0.65  # of a budget: the splits that are tried
_LARGEST = 1e3  # of an embedding's entries. A row that overflowed could spoil others in its pass


@dataclass
class State(tree_policy.State):
    news: Verified = field(init=False)  # of the last step


class Transfer(Block):
    """From a hidden state and the next token's embedding, the hidden states that are to come."""

    def __init__(self, hidden: int, tokens: int) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * hidden, tokens * hidden, bias=False)
        self.product = Projection(self.linear)

    def forward(self, taps: Tensor, embeddings: Tensor) -> Tensor:
        """[rows, tokens, hidden]. The hidden state is rounded first, as in a sample."""
        x, width = taps.bfloat16().to(embeddings), taps.shape[1:]
        changes = self.product(
            torch.cat([F.rms_norm(y, width, eps=1e-8) for y in (x, embeddings)], 1)
        )
        size = x.float().square().mean(1).sqrt().to(x.dtype)[:, None, None]
        return x[:, None] + size * changes.unflatten(1, (-1, *width))


class Ppd(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        tokens: int = limited(default=5, gt=0)  # stand-ins, and so the depth of a tree
        transfer_layers: int = limited(default=3, ge=0)  # 0: prompt tokens, through all layers

    kind = "ppd"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, shape = config or self.Config(), target.shape
        need_plain_attention(target, "ppd drafts with the target's own layers")
        super().__init__(target, config, depth=config.tokens)
        self.embed, self.head = TokenInput(target), frozen_head(target, config, shape)
        self.reads_kv, self._first = bool(self.taps), min(self.taps, default=0)
        if config.transfer_layers:
            self.transfer = Transfer(shape.hidden, config.tokens)
        else:
            self.prompt = nn.Parameter(torch.zeros(config.tokens, shape.hidden))

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        if config.transfer_layers >= shape.layers:
            raise UserError(f"transfer_layers: give fewer than the target's {shape.layers} layers.")
        return (shape.layers - config.transfer_layers,) if config.transfer_layers else ()

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        reason = "ppd trains through the target's own layers"
        need_plain_attention(target, reason)
        target.source.need_native(reason)
        return super().settled(target, config)

    # Drafting

    @property
    def prompt_embeddings(self) -> Tensor | None:
        return None if self.config.transfer_layers else self.prompt

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        if not self.config.transfer_layers:
            bounded = self.prompt.nan_to_num().clamp(-_LARGEST, _LARGEST)
            self.prompt = nn.Parameter(bounded.to(kernels.device, kernels.dtype), False)

    def new_state(self, origin: Origin) -> State:
        return State()

    def observe(self, states: Sequence[Any], verified: Sequence[Verified]) -> None:
        for state, news in zip(states, verified, strict=True):
            state.text, state.news = np.array(news.text), news

    def propose(self, states: Sequence[Any], budgets: Sequence[Budget]) -> list[Tree]:
        if self.config.transfer_layers:
            self._transfer(states, budgets)
            return super().propose(states, budgets)
        trees, depths = [Tree() for _ in states], dict[int, list[int]]()
        for at, state in enumerate(states):
            if (prompted := state.news.prompted) is not None and len(prompted):
                state.outputs = prompted.to(self.kernels.dtype)
                depths.setdefault(len(prompted), []).append(at)
        for depth, own in depths.items():
            # Drawn drafts could not be ranked anew, beside the prompt tokens, without bias.
            asked = [states[at] for at in own], [budgets[at]._replace(draw=None) for at in own]
            grown = replace(self.tree_policy, depth=depth).grow(self, *asked)
            for at, tree in zip(own, grown, strict=True):
                trees[at] = tree
        return [self._shared(*each) for each in zip(trees, budgets, strict=True)]

    def _shared(self, drafts: Tree, budget: Budget) -> Tree:
        """The mix of drafts and prompt tokens that promises most, in this step and the next."""
        counts = {min(len(drafts), round(share * budget.nodes)) for share in _DRAFT_SHARES}
        trees = (self._prompted(drafts.pruned(n)).pruned(budget.nodes) for n in sorted(counts))
        return max(trees, key=lambda tree: sum(tree.chances))

    def _prompted(self, tree: Tree) -> Tree:
        """Add prompt tokens below every node. They pay only if it is the last to be accepted."""
        lasts = {ROOT: 1.0} | dict(enumerate(tree.chances))
        for parent, chance in zip(tree.parents, tree.chances, strict=True):
            lasts[parent] -= chance
        for node, last in lasts.items():
            for k in range(self.config.tokens):
                tree.probes.add(node := tree.add(node, ~k, max(0.0, last) * _GAIN * _FADE**k))
        return tree

    def _transfer(self, states: Sequence[State], budgets: Sequence[Budget]) -> None:
        """Set each state's outputs. A tree can be no deeper than its budget has nodes."""
        counts = [max(1, min(self.config.tokens, budget.nodes)) for budget in budgets]
        kvs = [kv for state in states if (kv := state.news.kv)]
        taps = torch.stack([state.news.taps[-1, 0] for state in states])
        made = self.transfer(taps, self.embed([state.news.text[-1] for state in states]))
        x = torch.cat([own[:count] for own, count in zip(made, counts, strict=True)])
        ends = zip(kvs, counts, strict=True)
        rows = Rows.of([Segment(k.pages, range(k.length, k.length + n)) for k, n in ends], x.device)
        decoder = self.target.decoder
        for at in range(self._first, len(decoder.layers)):
            x = decoder.layers[at](x, decoder.rotations[at], kvs[0].cache[at], rows)
        for state, own in zip(states, x.split(counts), strict=True):
            state.outputs = own

    # Training

    @cached_property
    def frozen(self) -> FrozenLayers:
        """Loaded by the first training step, so that a replica never holds them twice."""
        positions = self.target.shape.context + self.config.tokens
        return FrozenLayers(self.target, self._first, positions)

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        if self.config.transfer_layers:
            self.transfer.linear.weight.zero_()
        else:
            self.prompt.copy_(self.embed.table().mean(0, dtype=torch.float32))

    @property
    def layout(self) -> Layout:
        layers = max(2, self.target.shape.layers - self._first)  # with one, no `text_tiles` come
        return Layout(self.config.tokens, lag=0, layers=layers, slots=self.config.tokens)

    def outputs(self, batch: Batch) -> list[Tensor]:
        if self.config.transfer_layers:
            text = batch.taps[:, 0].float()
            x = self.transfer(text[batch.roots - 1], self.embed(batch.tokens[batch.roots]))
        else:
            text, x = self.embed(batch.tokens), self.prompt.expand(len(batch.roots), -1, -1)
        return list(self.frozen(batch, text, x).unbind(1))
