"""CUDA graphs of the target's layers, one per padded row count.

A graph reads its rows from fixed buffers, and leaves every boundary behind. It holds nothing of a
drafter's, not even which taps are wanted, so a swap never makes it stale.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftloop.kernels.choose import relative_error, rounding
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.cache.pages import pages_for

log = logging.getLogger(__name__)

ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384)
_DEEPEST = 32  # a deeper tree runs with no graph
_PER_ROW = "positions", "slots", "prefix", "owner", "rank"
_HOST = torch.device("cpu")

Layers = Callable[[Tensor, Rows], list[Tensor]]
Replay = Callable[[], list[Tensor]]


class Recorder:
    """Turns a function into a replay of its launches. All its graphs share their scratch memory."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, function: Replay) -> Replay:
        function()  # nothing may compile during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            outputs = function()

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay


class Graphs:
    def __init__(self, layers: Layers, context: int, spare_page: int, device: torch.device) -> None:
        """Padding rows write their KV to `spare_page`, which no request may own."""
        self._layers, self._spare_page = layers, spare_page
        most = ROW_COUNTS[-1]

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        self._tokens = zeros(most)
        self._rows = Rows(
            **{name: zeros(most) for name in _PER_ROW},
            branch=zeros(most, _DEEPEST),
            pages=zeros(most, pages_for(context) + 1),
            spans=(),
        )
        record = Recorder()
        # The largest goes first, so that the others fit into its scratch memory.
        self._replays = {count: self._record(count, record) for count in reversed(ROW_COUNTS)}

    def can_run(self, tokens: list[int], segments: Sequence[Segment]) -> bool:
        deepest = max((len(path) for part in segments for path in part.branches), default=0)
        longest = max(len(segment.pages) for segment in segments)
        fits = deepest <= _DEEPEST and longest <= self._rows.pages.shape[1]
        return fits and len(tokens) <= ROW_COUNTS[-1]

    def run(self, tokens: list[int], segments: Sequence[Segment]) -> list[Tensor]:
        count = next(count for count in ROW_COUNTS if count >= len(tokens))
        self._fill(count, tokens, segments)
        return [boundary[: len(tokens)] for boundary in self._replays[count]()]

    def compare(self, vocab: int) -> None:
        """Raise unless each graph gives what the layers give, on rows that it was not made from."""
        device = self._tokens.device
        for count in ROW_COUNTS:
            tokens = [(7 * row + 1) % vocab for row in range(count)]
            tree = [[1 + node] for node in range(min(count, 8) - 1)]
            # The others store the first row's very key and value again, in the same slot.
            tokens[1 + len(tree) :] = tokens[:1] * (count - 1 - len(tree))
            segments = [Segment([self._spare_page], range(1), tree)]
            segments += [Segment([self._spare_page], range(1))] * (count - 1 - len(tree))
            found = self.run(tokens, segments)[-1]
            expected = self._layers(torch.tensor(tokens, device=device), Rows.of(segments, device))
            if not relative_error(found, expected[-1]) <= rounding(found.dtype):
                raise ValueError(f"the graph of {count} rows differs from a plain pass")

    def _record(self, count: int, record: Recorder) -> Replay:
        self._fill(count, [], [])
        first = {name: getattr(self._rows, name)[:count] for name in (*_PER_ROW, "branch")}
        tokens, rows = self._tokens[:count], replace(self._rows, **first)
        return record(lambda: self._layers(tokens, rows))

    def _fill(self, count: int, tokens: list[int], segments: Sequence[Segment]) -> None:
        """Fill the graphs' buffers. What lies beyond a row's branch and pages is never used."""
        padding = count - len(tokens)
        rows = Rows.of([*segments, *[Segment([self._spare_page], range(1))] * padding], _HOST)
        self._tokens[:count].copy_(torch.tensor(tokens + [0] * padding, device=_HOST))
        for name in (*_PER_ROW, "branch", "pages"):
            values = getattr(rows, name)
            getattr(self._rows, name)[tuple(map(slice, values.shape))].copy_(values)


def checked_graphs(
    layers: Layers, context: int, vocab: int, spare_page: int, device: torch.device
) -> Graphs | None:
    """The graphs, or None with a warning if they cannot be recorded or give other results."""
    try:
        graphs = Graphs(layers, context, spare_page, device)
        graphs.compare(vocab)
    except Exception as error:
        log.warning("CUDA graphs are off. %s: %s", type(error).__name__, error)
        return None
    return graphs
