"""The base of every trained kind: how its parts are trained, stored and used to draft."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.base import Drafter, Loss, Origin, Sample, Verified
from draftloop.drafters.device.texts import Level, Positions, Texts
from draftloop.drafters.parts.backbone import Backbone, DraftKVCache
from draftloop.drafters.parts.batch import Batch, Layout, packed
from draftloop.drafters.parts.head_loss import Objective
from draftloop.drafters.parts.heads import OutputHead
from draftloop.drafters.parts.inputs import HiddenStateInput
from draftloop.drafters.parts.losses import LossName, pooled
from draftloop.drafters.parts.tree_policy import Search, State, TreePolicy
from draftloop.drafters.parts.vocabulary import answer_counts, frequent_tokens
from draftloop.drafters.settings import limited
from draftloop.drafters.tree import Budget, Tree
from draftloop.kernels.reference import Kernels
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target


class TrainedDrafter(Drafter):
    """A drafter composed of inputs (`embed`, `fuse`), a `backbone`, a `head` and a `tree_policy`.

    A kind gives each tree node an *output*, from which the head scores the node's children. It does
    so in `roots` and `advance` for drafting, and in `outputs` for training. One that is `on_device`
    also does so with fixed shapes and no host read, in `device_roots` and `device_advance`.
    """

    class Config(Drafter.Config):
        vocab_size: int = limited(default=32000, gt=0)  # at most; a checkpoint holds the real size
        vocab_coverage: float = limited(default=0.97, gt=0, le=1)  # of the answers' tokens
        loss: LossName = "kl"
        unroll_decay: float = limited(default=0.8, gt=0)  # of the loss, per step of depth
        teacher_temperature: float = limited(default=0.5, gt=0)  # much traffic is greedy
        min_gain: float = limited(default=0.1, ge=0)  # tokens that another pass must promise
        pace: float = limited(default=1.0, gt=0)  # lower for an import, which has much to lose

    trainable = True
    on_device = False
    plain_weight = 0.0  # of the loss with no copying, which is how an export drafts
    head: OutputHead

    def __init__(
        self, target: Target, config: Any, shape: Shape | None = None, depth: int | None = None
    ) -> None:
        """`shape` is that of its own layers, if it has any, and `depth` limits its trees."""
        super().__init__(target, config)
        self.shape, self._sizes = shape or target.shape, shape and shape.sizes
        self.taps, self.pace = self.taps_for(target.shape, config), config.pace
        self.tree_policy = TreePolicy(config.min_gain, config.teacher_temperature, depth)
        self.register_state_dict_post_hook(_to_stored_names)
        self.register_load_state_dict_pre_hook(_from_stored_names)

    @property
    def vocabulary(self) -> np.ndarray:
        """The target's ids of the draft vocabulary, ascending."""
        return self.head.vocabulary

    @property
    def kv_cache(self) -> DraftKVCache | None:
        return next((part.kv_cache for part in self.children() if isinstance(part, Backbone)), None)

    # What a kind supplies

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Iterable[Tensor]:
        """Each request's new `State.outputs`. Its state still has the text of the last step."""
        raise NotImplementedError

    def advance(self, searches: Sequence[Search]) -> Tensor:
        """The outputs of every frontier's nodes. By default they were known in advance."""
        return torch.stack([s.state.outputs[len(path)] for s in searches for path in s.paths()])

    def absorb(self, positions: Positions) -> None:
        """Store the draft KV of positions that are older than `Texts.newest`, if it has any KV."""
        raise NotImplementedError

    def device_roots(self, texts: Texts) -> Tensor:
        """As `roots`: [requests, depths, width]."""
        raise NotImplementedError

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        """As `advance`, for the nodes of one level."""
        _, width, depth = level.tokens.shape
        return level.known[:, depth, None].repeat(1, width, 1).flatten(0, 1)

    @property
    def layout(self) -> Layout:
        """What its training batches must hold."""
        raise NotImplementedError

    def outputs(self, batch: Batch) -> list[Tensor]:
        """By depth, the outputs along each true answer: [rows, hidden].

        Row i of depth d drafts from answer token i, and predicts token i + d + 1. Where the answer
        has no such token, the output only has to be finite. If the batch has `branches`, their
        outputs follow the last depth's.
        """
        raise NotImplementedError

    def start(self, samples: Iterable[Sample]) -> None:
        """Set the first weights."""
        self.head.start()
        for part in self.children():
            if isinstance(part, HiddenStateInput):
                part.start(samples)

    def stored_prefixes(self) -> dict[str, str]:
        """How each part's tensor names begin, and how they begin in a checkpoint."""
        return {"embed.": "", "fuse.": "", "backbone.": "", "head.": ""}

    def side_loss(self, outputs: Tensor, hidden: Tensor, right: Tensor) -> Tensor | float:
        """More loss, [depths, rows], given the target's head input and which drafts were right."""
        return 0.0

    def confident(self, shares: Tensor, outputs: Tensor) -> Tensor:
        """The chances of each row's best candidates, given their shares of the softmax."""
        return shares

    # Drafting

    def pack(self, kernels: Kernels) -> None:
        if self._sizes and not kernels.supports(self._sizes):
            kernels = Kernels(kernels.device, kernels.dtype)
        super().pack(kernels.for_drafter())

    def new_state(self, origin: Origin) -> State:
        return State()

    def release(self, state: State) -> None:
        if cache := self.kv_cache:
            cache.pool.release(state.pages)

    def observe(self, states: Sequence[State], verified: Sequence[Verified]) -> None:
        for state, news, own in zip(states, verified, self.roots(states, verified), strict=True):
            state.text, state.outputs = np.array(news.text), own

    def propose(self, states: Sequence[State], budgets: Sequence[Budget]) -> list[Tree]:
        return self.tree_policy.grow(self, states, budgets)

    # Training

    @classmethod
    def untrained(cls, target: Target, config: Any, samples: Iterable[Sample]) -> Self:
        counts = answer_counts(samples, target.shape.vocab)
        tokens = frequent_tokens(counts, config.vocab_coverage, config.vocab_size)
        return cls._over(target, config, tokens, samples)

    @classmethod
    def _over(cls, target: Target, config: Any, tokens: Tensor, samples: Iterable[Sample]) -> Self:
        """An untrained drafter whose draft vocabulary is `tokens`."""
        drafter = cls(target, replace(cls.settled(target, config), vocab_size=len(tokens)))
        with torch.no_grad():
            drafter.start(samples)
            drafter.head.set_vocabulary(tokens)
        return drafter

    @torch.no_grad()
    def continued(self, config: Any, samples: Iterable[Sample]) -> Self:
        """A copy that keeps its draft vocabulary and adds to it, with the loss of `config`."""
        counts = answer_counts(samples, self.target.shape.vocab)
        wanted = frequent_tokens(counts, config.vocab_coverage, config.vocab_size)
        wanted = wanted[~self.head.t2d.cpu()[wanted] & (counts[wanted] > 0)]
        room = max(0, config.vocab_size - len(self.vocabulary)) if self.head.extensible else 0
        added = wanted[counts[wanted].argsort(descending=True, stable=True)[:room]]
        tokens = torch.cat([torch.from_numpy(self.vocabulary), added]).sort().values
        return self.with_vocabulary(tokens, loss=config.loss)

    @torch.no_grad()
    def with_vocabulary(self, tokens: Tensor, **options: Any) -> Self:
        """A copy that drafts these tokens, which ascend. Those that it has keep their rows."""
        copy = type(self)(self.target, replace(self.config, vocab_size=len(tokens), **options))
        sizes = {name: x.shape for name, x in copy.state_dict().items()}
        kept = {name: x for name, x in self.state_dict().items() if x.shape == sizes[name]}
        copy.load_state_dict(kept, strict=False)
        copy.head.set_vocabulary(tokens)
        had, stay = self.head.t2d.cpu()[tokens], copy.head.t2d[self.vocabulary]
        for new, old in zip(copy.head.lm_heads(), self.head.lm_heads(), strict=True):
            new.weight[had] = old.weight.cpu()[stay]
        return copy

    def tensors(self) -> dict[str, Tensor]:
        # Other engines apply `fc` to raw taps. The scales are powers of two, so folding is exact.
        if "tap_scale" in (tensors := self.state_dict()):
            tensors["fc.weight"] = tensors["fc.weight"] * tensors["tap_scale"]
        return tensors

    def load_tensors(self, tensors: dict[str, Tensor]) -> None:
        if "tap_scale" in tensors:
            tensors = tensors | {"fc.weight": tensors["fc.weight"] / tensors["tap_scale"]}
        self.load_state_dict(tensors)
        self.head.vocabulary = self.head.d2t.cpu().numpy() + np.arange(len(self.head.d2t))
        if not np.array_equal(self.vocabulary, self.head.t2d.cpu().numpy().nonzero()[0]):
            raise ValueError("its d2t and t2d name different tokens")

    def prepare(self, samples: Sequence[Sample]) -> Batch:
        longest_match, device = self.head.longest_match, self.target.device
        return packed(samples, self.layout, self.vocabulary, longest_match, device)

    def forward(self, batch: Batch, focus: float = 0.0) -> Loss:
        return self.loss_of(self.outputs(batch), batch, focus)

    def loss_of(self, by_depth: list[Tensor], batch: Batch, focus: float) -> Loss:
        nodes = by_depth.pop() if batch.branches else None
        # Each output moves to the row whose next token it predicts, so all depths share a teacher.
        outputs = torch.stack([x.roll(depth, 0) for depth, x in enumerate(by_depth)])
        config = self.config
        objective = Objective(config.loss, config.teacher_temperature, focus, self.plain_weight)
        sums, shares, right = self.head(outputs, batch, objective)
        sums = sums + (self.side_loss(outputs, batch.hidden, right) * shares).sum(1)
        if nodes is not None:
            rejected = self.head(nodes[None], batch.branches.scored(batch), objective)[0]
            sums = sums + F.pad(config.branch_weight * rejected, (0, len(sums) - 1))
        # Over all workers' rows, so that the gradient is the same however a batch is divided.
        weight, hits, rows = pooled(torch.stack([shares, right, batch.counted.float()]).sum(2))
        decay = self.config.unroll_decay ** torch.arange(len(sums), device=sums.device)
        loss = (sums / weight.clamp(min=1e-3) * decay).sum() / decay.sum()
        accuracies = enumerate(hits / rows.clamp(min=1e-3), 1)
        return loss, {f"accuracy_{depth}": share for depth, share in accuracies}


def _stored_names(drafter: TrainedDrafter, prefix: str) -> dict[str, str]:
    """Each tensor's name in `state_dict` and in checkpoints, by its name among the parts."""
    prefixes, names = drafter.stored_prefixes(), {}
    for name, _ in *drafter.named_parameters(), *drafter.named_buffers():
        own = max(filter(name.startswith, prefixes), key=len, default="")
        names[prefix + name] = prefix + prefixes.get(own, "") + name.removeprefix(own)
    return names


def _to_stored_names(drafter: Any, tensors: dict[str, Tensor], prefix: str, _: Any) -> None:
    for own, stored in _stored_names(drafter, prefix).items():
        if own in tensors:
            tensors[stored] = tensors.pop(own)


def _from_stored_names(drafter: Any, tensors: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for own, stored in _stored_names(drafter, prefix).items():
        if stored in tensors:
            tensors[own] = tensors.pop(stored)
