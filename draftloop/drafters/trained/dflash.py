"""DFlash (Chen et al., 2026): a block of tokens in one pass.

The target's features are every layer's keys and values for the text. A block is the newest token,
its *anchor*, and then mask tokens. It sees the text before the anchor, and itself. Slot k predicts
the token k places after the anchor.

Ours has the head that `CopyHead` describes. `correction_rank` and `confidence` follow DSpark, but
the correction is added before the head, and so needs no table of its own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Export, Sample, Verified
from draftloop.drafters.device.texts import Level, Positions, Texts
from draftloop.drafters.parts.attention import Heads, attend, rotated
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.heads import CopyOptions, FrozenHead, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput, checked_taps
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows
from draftloop.models.layers.block import Projection
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

_MOST_ANCHORS = 512


class DFlash(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        taps: tuple[int, ...] | None = None  # None: chosen from the target's depth
        layers: int = limited(default=1, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes
        block_size: int = limited(default=5, ge=2)  # with the anchor
        mask_token: int | None = limited(default=None, ge=0)  # None: the last id
        correction_rank: int = limited(default=0, ge=0)  # of what the token before adds to a slot
        confidence: bool = False  # a head that says how often a slot's best draft is right
        # These are for imported checkpoints.
        shape: Shape | None = None
        rope: dict[str, Any] | None = None  # its `rope_parameters`, if they scale, for an export
        own_embedding: bool = False
        rooted_window: bool = False  # a window ends before the anchor, as speculators trains it
        causal_layers: tuple[int, ...] = ()  # in which a slot does not see later ones

    kind = "dflash"
    export = Export("draftloop.registry.portable.dflash", ("vllm", "sglang", "speculators"))
    head: FrozenHead

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = self.settled(target, config or self.Config()), target.shape.hidden
        own = replace(target.shape.plain(config.layers, config.mlp_ratio * hidden), head_norms=True)
        super().__init__(target, config, shape := config.shape or own, config.block_size - 1)
        self.head = frozen_head(target, config, shape)
        table = torch.zeros(target.shape.vocab, shape.hidden) if config.own_embedding else None
        self.embed = TokenInput(target, table)
        self.fuse = HiddenStateInput(len(self.taps) * hidden, shape)
        self.hidden_norm = RMSNorm(shape)
        layers = [DecoderLayer(shape, window) for window in shape.windows]
        self.backbone = Backbone(shape, layers, target.shape.context + config.block_size)
        self.on_device = not any(shape.windows)  # with one, each slot needs a call of its own
        if rank := config.correction_rank:
            self.markov_in, self.markov_out = nn.Linear(hidden, rank), nn.Linear(rank, hidden)
            self.narrow = Projection(self.markov_in)
        if config.confidence:
            self.confidence_head = nn.Linear(hidden, 1)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return checked_taps(shape, config.taps)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        last = target.shape.vocab - 1
        if (mask := last if config.mask_token is None else config.mask_token) > last:
            raise UserError(f"mask_token: the target's last token is {last}, not {mask}.")
        return replace(config, taps=cls.taps_for(target.shape, config), mask_token=mask)

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        if self.config.correction_rank:
            self.markov_out.weight.zero_()

    def _blocks(self, anchors: Tensor) -> Tensor:
        masks = 0, self.config.block_size - 1
        return self.embed(F.pad(anchors[:, None], masks, value=self.config.mask_token).ravel())

    def _corrected(self, slots: Tensor, tokens_before: Sequence[int] | Tensor) -> Tensor:
        if not self.config.correction_rank:
            return slots
        before = F.rms_norm(self.embed(tokens_before), slots.shape[1:])
        return slots + self.markov_out(self.narrow(before))

    def _rotated(self, qkv: Tensor, positions: Tensor) -> Heads:
        return rotated(qkv, self.shape, self.backbone.kv_cache.rotations[positions])

    def _reach(self, layer: int) -> list[int]:
        """For each slot of a layer with a window, how many positions before the anchor it sees."""
        window, slots = self.shape.windows[layer], range(self.config.block_size)
        return [window if self.config.rooted_window else window - 1 - slot for slot in slots]

    # Drafting

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        for name in ("markov_out", "confidence_head"):
            if hasattr(self, name):
                getattr(self, name).to(kernels.device, kernels.dtype)
        self._unrotated = torch.zeros_like(self.backbone.kv_cache.rotations)
        self._unrotated[:, : self.shape.head_dim // 2] = 1

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        """A state's outputs are the root's, and then each slot's with no correction."""
        size, cache, texts, blocks = self.config.block_size, self.backbone.kv_cache, [], []
        for state, news in zip(states, verified, strict=True):
            anchor = len(news.text) - 1
            texts.append(cache.text(state, range(anchor - len(news.taps), anchor)))
            blocks.append(cache.text(state, range(anchor, anchor + size)))
        taps = torch.cat([news.taps for news in verified])
        self._store(taps, Rows.of(texts, taps.device))
        anchors = torch.tensor([news.text[-1] for news in verified], device=taps.device)
        return self._draft_blocks(anchors, Rows.of(blocks, taps.device))

    def _store(self, taps: Tensor, rows: Rows) -> None:
        context = self.hidden_norm(self.fuse(taps))
        for at, layer in enumerate(self.backbone.layers):
            self.backbone.kv_cache.attend(layer.self_attn.project(context), at, rows, window=1)

    def _draft_blocks(self, anchors: Tensor, rows: Rows) -> Tensor:
        x, size = self._blocks(anchors), self.config.block_size
        for at, layer in enumerate(self.backbone.layers):
            x = layer.finish(self._attend_in_block(layer.project(x), at, rows), x)
        slots = x.unflatten(0, (-1, size))[:, 1:]
        roots = self._corrected(slots[:, 0], anchors)
        return torch.cat([roots[:, None], slots[:, 1:]], 1)

    def _attend_in_block(self, qkv: Tensor, layer: int, rows: Rows) -> Tensor:
        """Attention for the blocks. The kernels are causal, so for a layer that is not, each row
        is rotated here and given the position of its block's last."""
        size, cache = self.config.block_size, self.backbone.kv_cache
        rotations, in_block = cache.rotations, list(range(1, size + 1))  # the slots that each sees
        if layer not in self.config.causal_layers:
            qkv = torch.cat(self._rotated(qkv, rows.positions), 1).flatten(1)
            last = rows.positions + size - 1 - rows.rank
            rows = replace(rows, positions=last, prefix=last + 1)
            rotations, in_block = self._unrotated, [size] * size
        windows = [0] * size
        if (window := self.shape.windows[layer]) and window < max(x[2] for x in rows.spans):
            windows = [far + near for far, near in zip(self._reach(layer), in_block, strict=True)]
        return cache.attend_each(qkv, layer, rows, windows * (len(qkv) // size), rotations)

    def advance(self, searches: Sequence[Search]) -> Tensor:
        before = [path[-1] for search in searches for path in search.paths()]
        return self._corrected(super().advance(searches), before)

    def confident(self, shares: Tensor, outputs: Tensor) -> Tensor:
        if not self.config.confidence:
            return shares
        best = self.confidence_head(self.head.norm(outputs)).sigmoid().float()
        return shares * (best / shares[:, :1]).clamp(min=1e-3, max=1)

    # Drafting on the device

    def absorb(self, positions: Positions) -> None:
        self._store(positions.taps, positions.rows)

    def device_roots(self, texts: Texts) -> Tensor:
        self.absorb(texts.newest)
        return self._draft_blocks(texts.roots, texts.block_rows(self.config.block_size))

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        slots = super().device_advance(texts, level)
        return self._corrected(slots, level.tokens[:, :, -1].flatten())

    # Training

    @property
    def layout(self) -> Layout:
        """A row's root is the position before its anchor. The text passes through no layer."""
        return Layout(self.config.block_size - 1, layers=1, slots=self.config.block_size)

    def prepare(self, samples: Sequence[Sample]) -> Batch:
        """The batch, without a long answer's end: memory use grows with anchors times text."""
        ends = [sample.prompt_length + _MOST_ANCHORS for sample in samples]
        cut = [
            Sample(x.text[:end], x.prompt_length, x.taps[: end - 1], x.hidden[:_MOST_ANCHORS])
            for x, end in zip(samples, ends, strict=True)
        ]
        return super().prepare(cut)

    def outputs(self, batch: Batch) -> list[Tensor]:
        assert batch.tiles
        size, anchors, rooted = self.config.block_size, batch.paths[0], self.config.rooted_window
        context = self.hidden_norm(self.fuse(batch.taps))
        x = self._blocks(anchors)
        ahead = torch.arange(1, size + 1, device=anchors.device)
        positions = (batch.positions[batch.roots, None] + ahead).flatten()
        for at, layer in enumerate(self.backbone.layers):
            text = self._rotated(layer.self_attn.project(context), batch.positions)
            q, k, v = (
                y.unflatten(0, (len(anchors), size))
                for y in self._rotated(layer.project(x), positions)
            )
            slots = list(map(Heads, q.unbind(1), k.unbind(1), v.unbind(1)))
            causal = at in self.config.causal_layers
            x = layer.finish(attend(q, text, slots, batch.tiles, layer.window, rooted, causal), x)
        drafts = x.unflatten(0, (len(anchors), size)).unbind(1)[1:]
        return list(map(self._corrected, drafts, batch.paths))

    def side_loss(self, outputs: Tensor, hidden: Tensor, right: Tensor) -> Tensor | float:
        if not self.config.confidence:
            return 0.0
        claims = self.confidence_head(self.head.norm(outputs))[..., 0]
        return F.binary_cross_entropy_with_logits(claims, right, reduction="none")
