"""What a drafter is given on the device: the ends of some texts, and a level of their trees."""

from typing import NamedTuple

import torch
from torch import Tensor

from draftloop.kernels.rows import Rows, kv_slots

LEAST_WINDOW = 8  # of `Texts.tokens`


class Positions(NamedTuple):
    """Positions of accepted text that a drafter takes in. Each sequence's are adjacent."""

    tokens: Tensor  # [rows] the token after each
    taps: Tensor  # [rows, taps, hidden]
    rows: Rows  # their places in the draft KV cache


class Texts(NamedTuple):
    """A batch of requests. A text's last token is its *root*, which the target has not seen."""

    slots: Tensor  # [requests] rows of `pages`
    ends: Tensor  # [requests] the position of each root
    pages: Tensor  # [slots, pages] of the draft KV cache
    tokens: Tensor  # [requests, window] up to the root. Before a text's start they are -1
    newest: Positions  # equally many for each request, up to the one before its root

    @property
    def roots(self) -> Tensor:
        return self.tokens[:, -1]

    def last(self, values: Tensor) -> Tensor:
        """Each request's last one, of values for the rows of `newest`."""
        return values.unflatten(0, (len(self.slots), -1))[:, -1].contiguous()

    def block_rows(self, size: int) -> Rows:
        """Rows for that many positions of each text, from its root on."""
        owners, ranks = self._grid(size)
        return text_rows(
            self.pages, owners, (self.ends[:, None] + ranks).flatten(), ranks.flatten()
        )

    def node_rows(self, places: Tensor) -> Rows:
        """Rows for tree nodes. places: [requests, width, depth], as in `Level`."""
        _, width, depth = places.shape
        owners, ranks = self._grid(width)
        prefix = self.ends[:, None].expand(-1, width).contiguous().flatten()
        branch = prefix[:, None] + places.flatten(0, 1)
        slots = kv_slots(self.pages, owners, branch[:, -1])
        return Rows(
            prefix + (depth - 1), slots, prefix, branch, owners, ranks.flatten(), self.pages
        )

    def _grid(self, count: int) -> tuple[Tensor, Tensor]:
        """For `count` rows of each request: their owners, and their ranks as [requests, count]."""
        ranks = torch.arange(count, device=self.slots.device).repeat(len(self.slots), 1)
        return self.slots[:, None].expand(-1, count).contiguous().flatten(), ranks


class Level(NamedTuple):
    """The nodes of one depth whose children are scored next. Every request has equally many."""

    tokens: Tensor  # [requests, width, depth] along each node's path
    places: Tensor  # likewise: how far beyond the text each of those has its draft KV
    parents: Tensor  # [requests * width, hidden] the output of each node's parent
    known: Tensor  # [requests, depths, hidden] what `device_roots` gave


def text_rows(pages: Tensor, owners: Tensor, positions: Tensor, ranks: Tensor) -> Rows:
    slots, branch = kv_slots(pages, owners, positions), positions.new_full((len(positions), 1), -1)
    return Rows(positions, slots, positions + 1, branch, owners, ranks, pages)
