"""DFlash (Chen et al., 2026): a block of tokens in one pass.

The target's features are every layer's keys and values for the text. A block is the newest token,
its *anchor*, and then mask tokens. It sees the text before the anchor, and itself. Slot k predicts
the token k places after the anchor.

Ours has the head that `CopyHead` describes, and the correction that `PathCell` describes. With
that, a tree may be deeper than the block, whose last slot then serves again, and the anchor's slot
adds to the first mask's. The slots also train bare, which is how an export drafts.

- `causal` is JetSpec's block. Its trees are best-first, as all of ours are.
- `correction_rank` and `confidence` are DSpark's. Its two tables are maps of the target's embedding
  and head here, since little data cannot fill a row for each token.
- `glancing` is Falcon's glancing distillation (Gao et al., 2025), on tokens and not on features.
- `passes` refines a block, as the steps of Speculative Diffusion (Christopher et al., 2025) and
  DEER do. Nothing is noised: a slot is shown what the last pass drafted before it, in training too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftloop.drafters.base import Export, Loss, Sample, Verified
from draftloop.drafters.device.texts import Level, Positions, Texts
from draftloop.drafters.parts.attention import Heads, attend, rotated
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Chunk, Layout
from draftloop.drafters.parts.corrections import CorrectedNorm, PassingNorm, PathCell
from draftloop.drafters.parts.head_loss import Objective, product_type
from draftloop.drafters.parts.heads import CopyOptions, FrozenHead, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput, checked_taps
from draftloop.drafters.parts.losses import pooled
from draftloop.drafters.parts.path_block import PathBlock
from draftloop.drafters.parts.path_search import PathSearch, compiled_search
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows
from draftloop.models.layers.block import Projection
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

_MOST_ANCHORS = 512
_BLOCK, _PATH_BLOCK = 5, 3  # with a path, more slots cost more than they add
_PATH_WIDTH = 256  # or the hidden size, if that is less
_PATH_DEPTH = 24  # of a tree, at most


class DFlash(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        taps: tuple[int, ...] | None = None  # None: chosen from the target's depth
        layers: int = limited(default=1, gt=0)
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes
        block_size: int | None = limited(default=None, ge=2)  # with the anchor. None: 5, or 3
        mask_token: int | None = limited(default=None, ge=0)  # None: the last id
        causal: bool = False  # no slot sees later ones, in any layer
        path_width: int | None = limited(default=None, ge=0)  # None: chosen for a new drafter
        unroll: int = limited(default=4, gt=0)  # depths trained with a path, if the block has fewer
        export_weight: float = limited(default=0.5, ge=0)  # of the loss of the bare first pass
        passes: int = limited(default=1, gt=0)
        glancing: float = limited(default=0.0, ge=0, le=1)  # slots revealed, per wrong one
        correction_rank: int = limited(default=0, ge=0)  # of what the token before adds to a slot
        # It adds to the slot, or to the logits by maps or by an import's tables. None: maps.
        correction: Literal["slot", "maps", "tables"] | None = None
        confidence: bool = False  # a head that says how often a slot's best draft is right
        # These are for imported checkpoints.
        shape: Shape | None = None
        rope: dict[str, Any] | None = None  # its `rope_parameters`, if they scale, for an export
        own_embedding: bool = False
        from_anchor: bool = False  # the anchor's slot drafts too, so each drafts one place further
        rooted_window: bool = False  # a window ends before the anchor, as speculators trains it
        causal_layers: tuple[int, ...] = ()  # in which a slot does not see later ones

    kind = "dflash"
    export = Export("draftloop.registry.portable.dflash", ("vllm", "sglang", "speculators"))
    head: FrozenHead

    def __init__(self, target: Target, config: Config | None = None) -> None:
        # A checkpoint that leaves these two open is from before there was a choice.
        config, hidden = config or self.Config(), target.shape.hidden
        config = replace(config, path_width=config.path_width or 0)
        config = self.settled(target, replace(config, correction=config.correction or "slot"))
        own = replace(target.shape.plain(config.layers, config.mlp_ratio * hidden), head_norms=True)
        assert config.block_size
        self.slots = config.block_size - (not config.from_anchor)  # that draft
        depth = max(self.slots, _PATH_DEPTH if config.path_width else 0)
        super().__init__(target, config, shape := config.shape or own, depth)
        self.head = frozen_head(target, config, shape)
        table = torch.zeros(target.shape.vocab, shape.hidden) if config.own_embedding else None
        self.embed = TokenInput(target, table)
        self.fuse = HiddenStateInput(len(self.taps) * hidden, shape)
        self.hidden_norm = RMSNorm(shape)
        layers = [DecoderLayer(shape, window) for window in shape.windows]
        self.backbone = Backbone(shape, layers, target.shape.context + config.block_size)
        self.on_device = not any(shape.windows)  # with one, each slot needs a call of its own
        self._add_correction(config, shape)
        if config.confidence:
            self.confidence_head = nn.Linear(self.head.lm_head.in_features, 1)
        self._search: PathSearch | None = None  # this and the next are a CPU's fast paths
        self._block: PathBlock | None = None

    def _add_correction(self, config: Config, shape: Shape) -> None:
        head: Any = self.head
        rank, hidden = config.correction_rank, shape.hidden
        if width := config.path_width:
            self.path, head.norm = PathCell(shape, width), CorrectedNorm(shape, width, gated=True)
        elif rank and config.correction == "tables":
            self.markov_w1 = TokenInput(self.target, torch.zeros(shape.vocab, rank))
            head.lm_head = nn.Linear(hidden + rank, len(head.d2t), False).requires_grad_(False)
            head.norm, head.logits = PassingNorm(shape), Projection(head.lm_head)
        elif rank:
            self.markov_in = nn.Linear(hidden, rank)
            self.narrow = Projection(self.markov_in)
            if config.correction == "maps":
                head.norm = CorrectedNorm(shape, rank, gated=False)
            else:
                self.markov_out = nn.Linear(rank, hidden)

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        return checked_taps(shape, config.taps)

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        last = target.shape.vocab - 1
        if (mask := last if config.mask_token is None else config.mask_token) > last:
            raise UserError(f"mask_token: the target's last token is {last}, not {mask}.")
        others = "correction_rank", "confidence", "from_anchor"
        rival = next((name for name in others if getattr(config, name)), None)
        if (width := config.path_width) is None:
            width = 0 if rival else min(_PATH_WIDTH, target.shape.hidden)
        if width and rival:
            raise UserError(f"{rival}: it cannot be used with a path_width. Set that to 0.")
        if width % 4:
            raise UserError(f"path_width: give a multiple of 4, not {width}.")
        for name, used in ("glancing", config.glancing), ("passes", config.passes > 1):
            if used and (config.from_anchor or config.correction == "tables"):
                raise UserError(f"{name}: it cannot be used with from_anchor or DSpark's tables.")
        if config.glancing and config.block_size == 2:
            raise UserError("glancing: a block_size of 2 has no token to reveal.")
        layers = config.shape.layers if config.shape else config.layers
        return replace(
            config,
            taps=cls.taps_for(target.shape, config),
            mask_token=mask,
            path_width=width,
            block_size=config.block_size or (_PATH_BLOCK if width else _BLOCK),
            correction=config.correction or "maps",
            causal_layers=tuple(range(layers)) if config.causal else config.causal_layers,
        )

    @classmethod
    def _over(
        cls, target: Target, config: Config, tokens: Tensor, samples: Iterable[Sample]
    ) -> Self:
        if config.correction == "tables":
            raise UserError("correction: only an import has tables, which are frozen. Use maps.")
        return super()._over(target, config, tokens, samples)

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(samples)
        if isinstance(self.head.norm, CorrectedNorm):
            self.head.norm.start()
        elif self.config.correction_rank:
            self.markov_out.weight.zero_()

    def stored_prefixes(self) -> dict[str, str]:
        norm = {"head.norm.": "correction.", "head.norm.slot.": "norm."}
        return super().stored_prefixes() | ({} if isinstance(self.head.norm, RMSNorm) else norm)

    def _masked(self, anchors: Tensor) -> Tensor:
        """The tokens of each anchor's block: [anchors, block_size]."""
        masks = 0, self.config.block_size - 1
        return F.pad(anchors[:, None], masks, value=self.config.mask_token)

    def _passes(self, tokens: Tensor, layers: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Each pass's blocks, [anchors, block_size, hidden], given how to run the `layers`."""
        x = self.embed(tokens.flatten())
        blocks = [layers(x).unflatten(0, tokens.shape)]
        for _ in range(1, self.config.passes):
            before = torch.cat([tokens[:, :1], self._guesses(blocks[-1][:, 1:-1])], 1)
            shown = F.pad(self.embed(before), (0, 0, 1, 0)).flatten(0, 1)
            blocks.append(layers(x + shown).unflatten(0, tokens.shape))
        return blocks

    @torch.no_grad()
    def _guesses(self, slots: Tensor) -> Tensor:
        """The likeliest token of each slot, with no correction and no copying."""
        best = self.head.logits(self.head.norm(slots.flatten(0, 1))).argmax(1)
        return (best + self.head.d2t[best]).view(slots.shape[:2])

    def _drafting_slots(self, blocks: Tensor, features: Tensor) -> Tensor:
        """[anchors, slots, width]. Each has room for its code, where a path puts its drive."""
        slots, config = blocks[:, -self.slots :], self.config
        if config.path_width:
            slots = torch.cat([slots[:, :1] + blocks[:, :1], slots[:, 1:]], 1)  # else unused
            return torch.cat([slots, self.path.drives(features, blocks).to(slots)], 2)
        return slots if config.correction == "slot" else F.pad(slots, (0, config.correction_rank))

    def _corrected(
        self, slots: Tensor, tokens: Sequence[int] | Tensor, parents: Tensor | None = None
    ) -> Tensor:
        """The outputs of nodes, from their slots, their tokens and their parents' outputs."""
        config, hidden = self.config, self.shape.hidden
        if config.path_width:
            above = None if parents is None else parents[:, hidden:]
            codes = self.path(slots[:, hidden:], self.embed(tokens), above)
        elif not config.correction_rank:
            return slots
        elif config.correction == "tables":
            codes = self.markov_w1(tokens)
        else:
            codes = self.markov_codes(tokens)
            if config.correction == "slot":
                return slots + self.markov_out(codes)
        return torch.cat([slots[:, :hidden], codes.to(slots)], 1)

    def markov_codes(self, tokens: Sequence[int] | Tensor) -> Tensor:
        return self.narrow(F.rms_norm(self.embed(tokens), [self.shape.hidden]))

    def _rotated(self, qkv: Tensor, positions: Tensor) -> Heads:
        return rotated(qkv, self.shape, self.backbone.kv_cache.rotations[positions])

    def _reach(self, layer: int) -> list[int]:
        """For each slot of a layer with a window, how many positions before the anchor it sees."""
        window, slots = self.shape.windows[layer], range(self.config.block_size)
        return [window if self.config.rooted_window else window - 1 - slot for slot in slots]

    # Drafting

    def pack(self, kernels: Kernels) -> None:
        if self.config.path_width:
            self._search = compiled_search(self, kernels)
        super().pack(kernels)
        if self._search and PathBlock.suits(self):
            self._block = PathBlock(self)
        for name in ("markov_out", "confidence_head"):
            if hasattr(self, name):
                getattr(self, name).to(kernels.device, kernels.dtype)
        self._unrotated = torch.zeros_like(self.backbone.kv_cache.rotations)
        self._unrotated[:, : self.shape.head_dim // 2] = 1

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Iterable[Tensor]:
        """A state's outputs are the root's, and then each slot's with no correction.

        The compiled search makes the root's itself, so with that a state has only the slots.
        """
        if self._block:
            return self._block(states, verified)
        size, cache, texts, blocks = self.config.block_size, self.backbone.kv_cache, [], []
        for state, news in zip(states, verified, strict=True):
            anchor = len(news.text) - 1
            texts.append(cache.text(state, range(anchor - len(news.taps), anchor)))
            blocks.append(cache.text(state, range(anchor, anchor + size)))
        taps = torch.cat([news.taps for news in verified])
        features = self._store(taps, Rows.of(texts, taps.device))
        last = [end - 1 for end in accumulate(len(news.taps) for news in verified)]
        anchors = torch.tensor([news.text[-1] for news in verified], device=taps.device)
        slots = self._draft_blocks(anchors, features[last], Rows.of(blocks, taps.device))
        return slots if self._search else self._with_roots(slots, anchors)

    def _with_roots(self, slots: Tensor, anchors: Sequence[int] | Tensor) -> Tensor:
        return torch.cat([self._corrected(slots[:, 0], anchors)[:, None], slots], 1)

    def _store(self, taps: Tensor, rows: Rows) -> Tensor:
        """Store the KV of those positions, and return their features."""
        features = self.hidden_norm(self.fuse(taps))
        for at, layer in enumerate(self.backbone.layers):
            self.backbone.kv_cache.attend(layer.self_attn.project(features), at, rows, window=1)
        return features

    def _draft_blocks(self, anchors: Tensor, features: Tensor, rows: Rows) -> Tensor:
        def layers(x: Tensor) -> Tensor:
            for at, layer in enumerate(self.backbone.layers):
                x = layer.finish(self._attend_in_block(layer.project(x), at, rows), x)
            return x

        return self._drafting_slots(self._passes(self._masked(anchors), layers)[-1], features)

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

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        if not self._search:
            return super().propose(states, budgets)
        if not any(budget.draw or budget.until for budget in budgets):  # it can honour neither
            return [self._search(self, *each) for each in zip(states, budgets, strict=True)]
        slots = torch.stack([state.outputs for state in states])
        rooted = [State(state.text) for state in states]
        for state, own in zip(
            rooted, self._with_roots(slots, [x.text[-1] for x in states]), strict=True
        ):
            state.outputs = own
        return super().propose(rooted, budgets)

    def advance(self, searches: Sequence[Search]) -> Tensor:
        slots, tokens, parents = [], [], []
        for search in searches:
            for node, path in zip(search.growth.frontier, search.paths(), strict=True):
                slots.append(search.state.outputs[min(len(path) + 1, self.slots)])
                tokens.append(path[-1])
                parents.append(search.outputs[search.growth.tree.parents[node]])
        return self._corrected(torch.stack(slots), tokens, torch.stack(parents))

    def confident(self, shares: Tensor, outputs: Tensor) -> Tensor:
        if not self.config.confidence:
            return shares
        best = self.confidence_head(self.head.norm(outputs)).sigmoid().float()
        return shares * (best / shares[:, :1]).clamp(min=1e-3, max=1)

    # Drafting on the device

    def absorb(self, positions: Positions) -> None:
        self._store(positions.taps, positions.rows)

    def device_roots(self, texts: Texts) -> Tensor:
        features = texts.last(self._store(texts.newest.taps, texts.newest.rows))
        slots = self._draft_blocks(texts.roots, features, texts.block_rows(self.config.block_size))
        return self._with_roots(slots, texts.roots)

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        _, width, depth = level.tokens.shape
        slots = level.known[:, min(depth + 1, self.slots), None].repeat(1, width, 1).flatten(0, 1)
        return self._corrected(slots, level.tokens[:, :, -1].flatten(), level.parents)

    # Training

    @property
    def layout(self) -> Layout:
        """A row's root is the position before its anchor. The text passes through no layer."""
        depths = max(self.slots, self.config.unroll if self.config.path_width else 0)
        return Layout(depths, layers=1, slots=self.config.block_size)

    def prepare(self, samples: Sequence[Sample]) -> Batch:
        """The batch, without a long answer's end: memory use grows with anchors times text."""
        ends = [sample.prompt_length + _MOST_ANCHORS for sample in samples]
        cut = [
            Sample(x.text[:end], x.prompt_length, x.taps[: end - 1], x.hidden[:_MOST_ANCHORS])
            for x, end in zip(samples, ends, strict=True)
        ]
        return super().prepare(cut)

    def outputs(self, batch: Batch) -> list[Tensor]:
        features, layers = self._over_text(batch)
        blocks = self._passes(self._masked(batch.paths[0]), layers)
        return self._along_answers(blocks[-1], features, batch)

    def forward(self, batch: Batch, focus: float = 0.0) -> Loss:
        config, tokens = self.config, self._masked(batch.paths[0])
        features, layers = self._over_text(batch)
        if config.glancing:
            tokens, batch = self._glance(tokens, layers, batch)
        blocks = self._passes(tokens, layers)
        loss, metrics = self.loss_of(self._along_answers(blocks[-1], features, batch), batch, focus)
        if config.export_weight and (config.path_width or config.passes > 1):
            loss = loss + config.export_weight * self._bare_loss(blocks[0], batch, focus)
        return loss, metrics

    def _over_text(self, batch: Batch) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The feature of each root, and a function that runs the layers on the roots' blocks."""
        size, rooted = self.config.block_size, self.config.rooted_window
        features = self.hidden_norm(self.fuse(batch.taps))
        ahead, dtype = torch.arange(1, size + 1, device=features.device), product_type(features)
        positions = (batch.positions[batch.roots, None] + ahead).flatten()
        texts = [
            self._rotated(layer.self_attn.project(features).to(dtype), batch.positions)
            for layer in self.backbone.layers
        ]

        def layers(x: Tensor) -> Tensor:
            assert batch.tiles
            for at, (layer, text) in enumerate(zip(self.backbone.layers, texts, strict=True)):
                heads = self._rotated(layer.project(x).to(dtype), positions)
                q, k, v = (y.unflatten(0, (-1, size)) for y in heads)
                slots = list(map(Heads, q.unbind(1), k.unbind(1), v.unbind(1)))
                causal = at in self.config.causal_layers
                mixed = attend(q, text, slots, batch.tiles, layer.window, rooted, causal)
                x = layer.finish(mixed, x)
            return x

        return features.index_select(0, batch.roots), layers

    def _along_answers(self, blocks: Tensor, features: Tensor, batch: Batch) -> list[Tensor]:
        slots, outputs = self._drafting_slots(blocks, features).unbind(1), list[Tensor]()
        for depth, tokens in enumerate(batch.paths):
            own = slots[min(depth, self.slots - 1)]
            outputs.append(self._corrected(own, tokens, outputs[-1] if depth else None))
        return outputs

    @torch.no_grad()
    def _glance(
        self, tokens: Tensor, layers: Callable[[Tensor], Tensor], batch: Batch
    ) -> tuple[Tensor, Batch]:
        """Reveal more of a block's tokens the more it drafts wrongly. Those are not scored."""
        true = batch.paths[1 : self.slots].T  # the last slot is never revealed
        slots = layers(self.embed(tokens.flatten())).unflatten(0, tokens.shape)[:, 1:-1]
        wrong = (self._guesses(slots) != true).float().mean(1, keepdim=True)
        shown = torch.rand_like(true, dtype=torch.float32) < self.config.glancing * wrong
        tokens = torch.cat([tokens[:, :1], true.where(shown, tokens[:, 1:-1]), tokens[:, -1:]], 1)
        shown = F.pad(shown, (0, len(batch.paths) - shown.shape[1])).T
        scored = torch.stack([~x.roll(depth) for depth, x in enumerate(shown)])
        return tokens, batch._replace(counted=batch.counted & scored)

    def _bare_loss(self, blocks: Tensor, batch: Batch, focus: float) -> Tensor:
        """The loss with no correction and no copying. Each row takes one slot, to save time."""
        rows = torch.arange(len(blocks), device=blocks.device)
        depths = (rows - batch.firsts) % self.slots  # so no draft starts before its answer
        chosen = (rows - depths) * blocks.shape[1] + 1 + depths
        size = len(self.vocabulary)
        bare = batch._replace(
            counted=batch.counted.gather(0, depths[None]),
            chunks=tuple(Chunk(chunk.rows, chunk.tokens[:size]) for chunk in batch.chunks),
        )
        objective = Objective(self.config.loss, self.config.teacher_temperature, focus)
        sums, shares, _ = self.head(
            blocks.flatten(0, 1).index_select(0, chosen)[None], bare, objective
        )
        return sums[0] / pooled(shares.sum()).clamp(min=1e-3)

    def side_loss(self, outputs: Tensor, hidden: Tensor, right: Tensor) -> Tensor | float:
        if not self.config.confidence:
            return 0.0
        claims = self.confidence_head(self.head.norm(outputs))[..., 0]
        return F.binary_cross_entropy_with_logits(claims, right, reduction="none")
