"""The states of recurrent layers: one for each running sequence, and snapshots of prefixes."""

import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.recurrence import LEVEL, ROW, Recurrence, Scan
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import PAGE_SIZE, Rows


class States:
    """A *snapshot* is a copy of a sequence's state, taken as its text fills a page."""

    def __init__(
        self, layers: int, size: int, sequences: int, snapshots: int, device: torch.device
    ) -> None:
        self.snapshots = snapshots  # they come first in `tensor`
        self.tensor = Kernels(device, torch.float32).zeros(layers, snapshots + sequences, size)

    def restore(self, sequence: int, snapshot: int) -> None:
        """Go on from a snapshot. A sequence that begins at position 0 needs none."""
        self.tensor[:, self.snapshots + sequence] = self.tensor[:, snapshot]

    def begin(self, rows: Rows) -> "StatePass":
        """This reads the rows from the device."""
        positions, owner, rank, branch = (
            x.cpu().numpy() for x in (rows.positions, rows.owner, rows.rank, rows.branch)
        )
        snapshot = np.full_like(owner, -1)
        if rows.snapshots is not None:
            named = rows.snapshots[rows.owner, rows.positions // PAGE_SIZE].cpu().numpy()
            taken = (positions % PAGE_SIZE == PAGE_SIZE - 1) & (named < self.snapshots)
            snapshot[taken] = named[taken]
        level, state = (branch >= 0).sum(1), self.snapshots + owner
        steps = np.stack([np.arange(len(owner)), level, state, positions == 0, snapshot], 1)
        depth_first = np.lexsort((*branch.T[::-1], np.cumsum(rank == 0)))
        return StatePass(self.tensor, steps, Scan.of(steps[depth_first]))


class StatePass:
    """One forward pass. Its text advances the states, and its nodes wait for `commit`."""

    def __init__(self, tensor: Tensor, steps: np.ndarray, scan: Scan) -> None:
        self._tensor, self._steps, self._scan = tensor, steps, scan
        self._nodes = np.flatnonzero(steps[:, LEVEL])
        self._picked = torch.from_numpy(self._nodes).to(tensor.device)
        self._layers: list[tuple[Recurrence, Tensor]] = []  # each with the inputs of the nodes

    def run(self, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        """The next recurrent layer's outputs."""
        states = self._tensor[len(self._layers)]
        self._layers.append((recurrence, inputs.index_select(0, self._picked)))
        return recurrence(inputs, states, self._scan)

    def commit(self, accepted: np.ndarray) -> None:
        """Advance the states by the nodes in these rows: each sequence's path, from its root down.

        Later passes may have run, but none with these sequences.
        """
        if not len(accepted):
            return
        steps = self._steps[accepted]
        steps[:, ROW], steps[:, LEVEL] = np.arange(len(steps)), 0
        scan = Scan.of(steps)
        rows = torch.from_numpy(self._nodes.searchsorted(accepted)).to(self._tensor.device)
        for (recurrence, inputs), states in zip(self._layers, self._tensor, strict=True):
            recurrence(inputs.index_select(0, rows), states, scan)
