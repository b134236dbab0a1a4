"""A small language model, as in the first papers (Leviathan et al., 2023; Chen et al., 2023).

It is an existing model with the target's token ids, or is cut from the target's own layers. Ours
has the head that `CopyHead` describes. With `parallel`, mask rows after the text give every depth
in one pass, as in PARD (An et al., 2025) and ParallelSpec (Xiao et al., 2024).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from draftloop.drafters.base import Export, Origin, Sample, Verified
from draftloop.drafters.parts import known_paths
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.heads import CopyHead, CopyOptions, FrozenHead, frozen_head
from draftloop.drafters.parts.inputs import TokenInput
from draftloop.drafters.parts.tree_policy import State
from draftloop.drafters.parts.vocabulary import token_conflict
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.errors import UserError
from draftloop.models.decoder import EMBEDDING, FINAL_NORM, HEAD
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape
from draftloop.models.source import Source
from draftloop.models.target import Target


class LanguageModel(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        model: str | None = None  # a hub name or a folder. None: cut from the target
        layers: int = limited(default=2, gt=0)  # of the target: its first ones, and its last
        parallel: int = limited(default=0, ge=0)  # drafts per pass. 0: a pass per depth
        # These are read from the model.
        shape: Shape | None = None
        rope: dict[str, Any] | None = None  # its `rope_parameters`, if they scale, for an export
        tied: bool = True

    kind = "lm"
    export = Export("draftloop.registry.portable.lm", ("vllm", "sglang"))
    head: FrozenHead

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config = config or self.Config()
        shape = config.shape or _cut(target.shape, config.layers)
        super().__init__(target, config, shape, config.parallel or None)
        self.context = min(self.context, shape.context)
        if config.model:
            self.pace /= 10  # it has little to learn, and much to lose
            table = torch.zeros(target.shape.vocab, shape.hidden, dtype=torch.bfloat16)
            self.embed = TokenInput(target, table)
            self.head = frozen_head(target, config, shape, self.embed.table)
            self.head.own_head = None if config.tied else table.clone()
        else:
            self.embed, self.head = TokenInput(target), frozen_head(target, config, shape)
        layers = [DecoderLayer(shape, window) for window in shape.windows]
        self.backbone = Backbone(shape, layers, target.shape.context + config.parallel)
        if config.parallel:
            self.mask = nn.Parameter(torch.zeros(1, shape.hidden))

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        if config.model is None:
            target.source.need_native("lm is cut from the target's layers, unless a model is named")
            return replace(config, shape=_cut(target.shape, config.layers))
        source = Source(config.model)
        source.need_native("lm runs on our own decoder")
        if conflict := token_conflict(source.tokenizer, target.source.tokenizer):
            raise UserError(
                f"{source.name}: its tokenizer is not that of {target.source.name}: {conflict}."
            )
        shape = source.shape
        rope = source.settings()["rope_parameters"] if shape.rope_frequencies else None
        return replace(config, model=source.name, shape=shape, rope=rope, tied=source.ties_head)

    @classmethod
    def untrained(cls, target: Target, config: Config, samples: Iterable[Sample]) -> Self:
        """A published model keeps its whole vocabulary: it knows tokens that no sample has."""
        if shape := config.model and cls.settled(target, config).shape:
            return cls._over(target, config, torch.arange(min(shape.vocab, target.shape.vocab)), [])
        return super().untrained(target, config, samples)

    def as_published(self) -> Self | None:
        return self.untrained(self.target, self.config, []) if self.config.model else None

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        source = Source(self.config.model) if self.config.model else self.target.source
        kept = [*range(self.shape.layers - 1), source.shape.layers - 1]
        for layer, at in zip(self.backbone.layers, kept, strict=True):
            prefix = f"model.layers.{at}."
            layer.load_state_dict(
                {name: source.tensor(prefix + name) for name in layer.state_dict()}
            )
        if self.config.model:
            self.head.norm.weight.copy_(source.tensor(FINAL_NORM))
            for table, name in (self.embed.table(), EMBEDDING), (self.head.table(), HEAD):
                rows = source.tensor(name)[: len(table)]  # an id that it lacks keeps zeros
                table[: len(rows)] = rows
            if isinstance(self.head, CopyHead):
                self.head.copy_head.bias.zero_()  # it copies well enough already
        if self.config.parallel:
            self.mask.copy_(self.embed.table().float().mean(0))

    def new_state(self, origin: Origin) -> State:
        return known_paths.PathState()

    def observe(self, states: Sequence[Any], verified: Sequence[Verified]) -> None:
        if self.config.parallel:
            return super().observe(states, verified)
        known_paths.observe(self, states, [news.text for news in verified])

    def propose(self, states: Sequence[Any], budgets: Sequence[Budget]) -> list[Tree]:
        if self.config.parallel:
            return super().propose(states, budgets)
        return known_paths.grow(self, states, budgets)

    def draft_ahead(self, states: Sequence[Any]) -> Iterator[None]:
        return iter(()) if self.config.parallel else known_paths.grow_ahead(self, states)

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Iterable[Tensor]:
        """With `parallel`."""
        rows, segments, masks = [], [], self.config.parallel - 1
        for state, news in zip(states, verified, strict=True):
            rows.append(self.embed(news.text[len(state.text) :]))
            if masks:  # the next rows of text take their slots
                rows.append(self.mask.to(rows[-1]).expand(masks, -1))
            positions = range(len(state.text), len(news.text) + masks)
            segments.append(self.backbone.kv_cache.text(state, positions))
        x = torch.cat(rows)
        if not masks:
            return self.backbone.prefill(x, segments)[:, None]
        parts = self.backbone(x, segments).split([s.size for s in segments])
        return [part[-1 - masks :] for part in parts]

    @property
    def layout(self) -> Layout:
        return Layout(self.config.parallel or 1, lag=0, layers=len(self.backbone.layers))

    def outputs(self, batch: Batch) -> list[Tensor]:
        return self.backbone.unroll(
            batch, self.embed(batch.tokens), lambda depth, outputs: self.mask.expand_as(outputs)
        )


def _cut(shape: Shape, layers: int) -> Shape:
    if layers > shape.layers:
        raise UserError(f"layers: the target has only {shape.layers}.")
    return replace(shape, layers=layers, windows=shape.windows[: layers - 1] + shape.windows[-1:])
