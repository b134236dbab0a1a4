"""The base of kinds that draft one depth at a time, from the target's hidden states.

Row t pairs a *feature* of position t with the embedding of token t + 1, and predicts token t + 2.
In the text, features come from the target's taps. Deeper in the tree, the backbone's previous
output stands in for them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from draftloop.drafters.base import Verified
from draftloop.drafters.device.texts import Level, Positions, Texts
from draftloop.drafters.parts.backbone import Backbone
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.trained.base import TrainedDrafter
from draftloop.kernels.rows import Segment


class AutoregressiveDrafter(TrainedDrafter):
    backbone: Backbone
    fuse: Callable[[Tensor], Tensor]  # taps to features

    def _rows(self, tokens: Sequence[int] | Tensor, features: Tensor) -> Tensor:
        """The backbone's inputs."""
        raise NotImplementedError

    def _fed_back(self, outputs: Tensor) -> Tensor:
        """The features that these outputs give the next depth."""
        raise NotImplementedError

    def _run_nodes(self, x: Tensor, segments: list[Segment]) -> Tensor:
        return self.backbone(x, segments)

    # Drafting

    @property
    def lookback(self) -> int:
        return self.backbone.kv_cache.lookback

    def roots(self, states: Sequence[State], verified: Sequence[Verified]) -> Tensor:
        tokens, segments, needed = [], [], [news.taps[-self.lookback :] for news in verified]
        for state, news, taps in zip(states, verified, needed, strict=True):
            end = len(news.text) - 1
            tokens += news.text[-len(taps) :]
            segments.append(self.backbone.kv_cache.text(state, range(end - len(taps), end)))
        rows = self._rows(tokens, self.fuse(torch.cat(needed)))
        return self.backbone.prefill(rows, segments)[:, None]

    def advance(self, searches: Sequence[Search]) -> Tensor:
        tokens, parents = [], []
        for search in searches:
            tree, frontier = search.growth.tree, search.growth.frontier
            tokens += [tree.tokens[node] for node in frontier]
            parents += [search.outputs[tree.parents[node]] for node in frontier]
        segments = [self.backbone.kv_cache.frontier(s, len(s.state.text) - 1) for s in searches]
        return self._run_nodes(self._rows(tokens, self._fed_back(torch.stack(parents))), segments)

    # Drafting on the device

    def absorb(self, positions: Positions) -> None:
        self.backbone.store(self._rows(positions.tokens, self.fuse(positions.taps)), positions.rows)

    def device_roots(self, texts: Texts) -> Tensor:
        tokens, taps, rows = texts.newest
        return texts.last(self.backbone(self._rows(tokens, self.fuse(taps)), rows))[:, None]

    def device_advance(self, texts: Texts, level: Level) -> Tensor:
        x = self._rows(level.tokens[:, :, -1].flatten(), self._fed_back(level.parents))
        return self.backbone(x, texts.node_rows(level.places))
