"""Kangaroo (Liu et al., 2024): the target's first layers draft, through a small adapter.

Drafting stops early where confidence is low, as it does for every kind. Ours has the head that
`CopyHead` describes, and a narrow MLP in the adapter. The target runs its first layers again when
it verifies: their rows cost it little, and the engine needs no special pass.

With `deeper_exits`, nested sub-models train together, as in S2D (Kavehzadeh et al., 2024). Ours
keep the target's layers frozen, and share the adapter and the head. Each request then chooses its
exit as it runs, as in DEL (Zarch et al., 2025): the verifying pass gives every exit's hidden state,
and so shows what each would have drafted. A deeper exit's passes must promise more in proportion,
which stands for DEL's choice of a length.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from draftloop.drafters.base import Loss, Narrowed, Origin, Sample, Verified
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.batch import Batch, Layout
from draftloop.drafters.parts.exit_choice import ExitChoice, pass_cost
from draftloop.drafters.parts.heads import CopyOptions, frozen_head
from draftloop.drafters.parts.inputs import HiddenStateInput, TokenInput
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.settings import limited
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.drafters.tree import Budget, Tree
from draftloop.errors import UserError
from draftloop.kernels.rows import Segment
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape
from draftloop.models.target import Target

_MOST_SCORED = 16  # of the tokens that one call observes


@dataclass(kw_only=True)
class ExitState(State):
    choice: ExitChoice
    exit: int  # an index into the drafter's taps
    stored: list[int]  # for each exit, how many tokens have their KV in all the layers below it
    answering: bool = False  # its new tokens are the target's, and not the prompt's


class Kangaroo(TrainedDrafter):
    class Config(CopyOptions, TrainedDrafter.Config):
        exit_layer: int = limited(default=2, gt=0)  # how many of the target's layers it runs
        deeper_exits: tuple[int, ...] = ()  # more such counts, ascending
        fixed_exit: int | None = None  # the one that drafts. None: each request chooses
        mlp_ratio: int = limited(default=1, gt=0)  # the MLP's width, in hidden sizes

    kind = "kangaroo"

    def __init__(self, target: Target, config: Config | None = None) -> None:
        config, hidden = config or self.Config(), target.shape.hidden
        super().__init__(target, config, shape := target.shape.plain(1, config.mlp_ratio * hidden))
        self.head = frozen_head(target, config, shape)
        self.embed, self.fuse = TokenInput(target), HiddenStateInput(hidden, shape)
        self.deeper: Any = nn.ModuleList(HiddenStateInput(hidden, shape) for _ in self.taps[1:])
        self._chooses = len(self.taps) > 1 and config.fixed_exit is None
        self._first_exit = config.fixed_exit or config.exit_layer
        # The draft KV cache has the target's layers, and then the adapter once for each exit.
        below = self.taps[-1] + len(self.deeper) if self._chooses else self._first_exit
        self.backbone = Backbone(shape, [DecoderLayer(shape)], target.shape.context, below)

    def stored_prefixes(self) -> dict[str, str]:
        return super().stored_prefixes() | {"backbone.layers.0.": "adapter."}

    @classmethod
    def taps_for(cls, shape: Shape, config: Config) -> tuple[int, ...]:
        exits = config.exit_layer, *config.deeper_exits
        if config.exit_layer > shape.layers:
            raise UserError(f"exit_layer: the target has only {shape.layers} layers.")
        if list(exits) != sorted(set(exits)) or exits[-1] > shape.layers:
            raise UserError(
                f"deeper_exits: give ascending layers above exit_layer, up to {shape.layers}."
            )
        if config.fixed_exit not in (None, *exits):
            raise UserError(f"fixed_exit: give one of the exits, which are {list(exits)}.")
        return exits

    @classmethod
    def settled(cls, target: Target, config: Config) -> Config:
        target.source.need_native("kangaroo runs the target's first layers")
        return super().settled(target, config)

    def _fused(self, at: int, hidden: Tensor) -> Tensor:
        return (self.deeper[at - 1] if at else self.fuse)(hidden)

    # Drafting

    def new_state(self, origin: Origin) -> ExitState:
        choice, at = ExitChoice(self.taps, self.target.shape.layers), self._first_exit
        return ExitState(choice=choice, exit=self.taps.index(at), stored=[0] * len(self.taps))

    def roots(self, states: Sequence[Any], verified: Sequence[Verified]) -> list[Tensor]:
        if self._chooses:
            self._choose(states, verified)
        outputs: dict[int, Tensor] = {}
        for at, members in _by_exit(states).items():
            found = self._roots(at, [states[n] for n in members], [verified[n] for n in members])
            outputs.update(zip(members, found[:, None], strict=True))
        return [outputs[n] for n in range(len(states))]

    def _roots(self, at: int, states: Sequence[ExitState], verified: Sequence[Verified]) -> Tensor:
        """The roots of one exit. Its layers catch up on the text that shallower exits took in."""
        cache, tokens, segments = self.backbone.kv_cache, [], []
        for state, news in zip(states, verified, strict=True):
            tokens += news.text[state.stored[at] :]
            segments.append(cache.text(state, range(state.stored[at], len(news.text))))
            state.stored[: at + 1] = [len(news.text)] * (at + 1)
        x = self._shallow(at, tokens, segments)
        if not self._chooses:
            return self.backbone.prefill(x, segments)
        last = np.cumsum([segment.size for segment in segments]) - 1  # `_choose` ran the others
        return self._adapted(at, x[last], [Segment(s.pages, s.text[-1:]) for s in segments])

    def _choose(self, states: Sequence[ExitState], verified: Sequence[Verified]) -> None:
        """Run the adapter on each exit's verified hidden states, and see which drafts best."""
        segments = [
            self.backbone.kv_cache.text(state, range(len(news.text) - 1)[-len(news.taps) :])
            for state, news in zip(states, verified, strict=True)
        ]
        taps = torch.cat([news.taps for news in verified]).unbind(1)
        outputs = [self._adapted(at, self._fused(at, x), segments) for at, x in enumerate(taps)]
        parts = torch.stack(outputs).split([segment.size for segment in segments], 1)
        for state, news, own in zip(states, verified, parts, strict=True):
            if state.answering:
                state.choice.add(self._right(own[:, -_MOST_SCORED:], np.array(news.text)))
                state.exit = state.choice.best()

    def _right(self, outputs: Tensor, text: np.ndarray) -> np.ndarray:
        """[rows, exits]: whether `outputs`, [exits, rows, hidden], draft the text's last tokens."""
        exits, rows, _ = outputs.shape
        columns = self.head.columns(text[:end] for end in range(-rows, 0))
        scores = self.head.score(outputs.flatten(0, 1), [(columns, rows)] * exits)
        return columns.tokens[torch.stack(scores, 1).argmax(2).cpu().numpy()] == text[-rows:, None]

    def propose(self, states: Sequence[Any], budgets: Sequence[Budget]) -> list[Tree]:
        trees: dict[int, Tree] = {}
        for at, members in _by_exit(states).items():
            cost = pass_cost(self.taps[at]) / pass_cost(self.taps[0])
            policy = replace(self.tree_policy, min_gain=cost * self.tree_policy.min_gain)
            grown = policy.grow(self, [states[n] for n in members], [budgets[n] for n in members])
            trees.update(zip(members, grown, strict=True))
        for state in states:
            state.answering = True
        return [trees[n] for n in range(len(states))]

    def advance(self, searches: Sequence[Search]) -> Tensor:
        [at] = _by_exit([search.state for search in searches])
        segments = [self.backbone.kv_cache.frontier(s, len(s.state.text)) for s in searches]
        tokens = [path[-1] for search in searches for path in search.paths()]
        return self._adapted(at, self._shallow(at, tokens, segments), segments)

    def _shallow(self, at: int, tokens: list[int], segments: list[Segment]) -> Tensor:
        layers = list(self.target.decoder.layers)[: self.taps[at]]
        return self._fused(at, self.backbone.kv_cache.run(layers, self.embed(tokens), segments))

    def _adapted(self, at: int, x: Tensor, segments: list[Segment]) -> Tensor:
        plane = self.taps[-1] + at if self._chooses else self.backbone.first
        return self.backbone.kv_cache.run(self.backbone.layers, x, segments, plane)

    # Training

    def start(self, samples: Iterable[Sample]) -> None:
        super().start(Narrowed(samples, self.taps[:1], self.taps))
        for tap, fuse in zip(self.taps[1:], self.deeper, strict=True):
            fuse.start(Narrowed(samples, (tap,), self.taps))

    @property
    def layout(self) -> Layout:
        return Layout(depths=1, lag=0, layers=1)

    def outputs(self, batch: Batch) -> list[Tensor]:
        """Those of the shallowest exit whose tap the batch still has.

        The taps are what the first layers give, so training does not run them.
        """
        at = len(self.taps) - batch.taps.shape[1]
        return self.backbone.unroll(batch, self._fused(at, batch.taps[:, 0]))

    def forward(self, batch: Batch, focus: float = 0.0) -> Loss:
        """The mean of the exits' losses, and the shallowest one's metrics."""
        one_exit, exits = super().forward, range(len(self.taps))
        results = [one_exit(batch._replace(taps=batch.taps[:, at:]), focus) for at in exits]
        return torch.stack([loss for loss, _ in results]).mean(), results[0][1]


def _by_exit(states: Sequence[Any]) -> dict[int, list[int]]:
    """The numbers of the states that are at each exit."""
    groups: dict[int, list[int]] = {}
    for number, state in enumerate(states):
        groups.setdefault(state.exit, []).append(number)
    return groups
