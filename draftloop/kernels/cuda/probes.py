"""Fixed inputs on which the kernels are checked and timed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftloop.kernels.cuda import attention
from draftloop.kernels.reference import Kernels, Matrix, Sizes
from draftloop.kernels.rows import PAGE_SIZE, Rows, Segment
from draftloop.kernels.sampling import Option, SampledRows, Samplers


class Noise:
    """Normal numbers on the kernels' device, the same ones at every start."""

    def __init__(self, kernels: Kernels) -> None:
        self._dtype, self._generator = kernels.dtype, torch.Generator(kernels.device).manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=self._dtype, device=self._generator.device)
        return values.normal_(std=scale, generator=self._generator)


def weight_shapes(sizes: Sizes) -> list[tuple[int, int]]:
    """The outputs and inputs of a layer's four products, in the order that they run."""
    attended = sizes.heads * sizes.head_dim
    qkv = attended + 2 * sizes.kv_heads * sizes.head_dim
    hidden, intermediate = sizes.hidden, sizes.intermediate
    return [(qkv, hidden), (hidden, attended), (2 * intermediate, hidden), (hidden, intermediate)]


def product_bits(matrix: Matrix, x: Tensor) -> Tensor:
    """A product beside what rounding took from it, which shows more bits of the float32 sums."""
    rounded = matrix(x)
    return torch.cat([rounded, matrix(x, -rounded)], 1)


class Context:
    """A KV cache in which `sequences` texts of `length` tokens lie in shuffled pages."""

    def __init__(self, kernels: Kernels, sizes: Sizes, length: int, sequences: int = 1) -> None:
        self.kernels, self.length, self._noise = kernels, length, Noise(kernels)
        self._width, each = weight_shapes(sizes)[0][0], -(-length // PAGE_SIZE)
        order = torch.randperm(sequences * each, generator=torch.Generator().manual_seed(0))
        self.pages: list[list[int]] = order.view(sequences, each).tolist()
        self.cache = self._noise(2, sizes.kv_heads, len(order) * PAGE_SIZE, sizes.head_dim)
        angles = 3 * self._noise(length, sizes.head_dim // 2).float()
        self.rotations = torch.cat([angles.cos(), angles.sin()], 1)

    def qkv(self, rows: int) -> Tensor:
        return self._noise(rows, self._width)

    def rows(self, segments: Sequence[Segment]) -> Rows:
        return Rows.of(segments, self.kernels.device)


class Continuation(Context):
    """The last `depth` tokens of a long text, attended to in three ways that must give equal bits.

    By default the text is long enough that every split has keys and the first has two runs, and
    the tree is deep enough that some ancestors are far keys.
    """

    def __init__(self, kernels: Kernels, sizes: Sizes) -> None:
        keys = attention.block_keys(sizes.head_dim, kernels.dtype)
        self.depth = attention.NEAR + 3
        self.start = keys * attention.RUN * attention.SPLITS + keys - 1
        super().__init__(kernels, sizes, self.start + self.depth + 3, sequences=2)
        self.inputs = self.qkv(self.depth)

    def as_text(self, window: int, using: Kernels | None = None) -> Tensor:
        using, text = using or self.kernels, range(self.start, self.start + self.depth)
        qkv, cache = self.inputs.to(using.dtype), self.cache.to(using.dtype, copy=True)
        rows = self.rows([Segment(self.pages[0], text)])
        return using.attend(qkv, self.rotations, cache, rows, window)

    def in_chunks(self, window: int) -> Tensor:
        """The first and the last are single tokens, as in plain decoding."""
        cache, found = self.cache.clone(), []
        for first, end in (0, 1), (1, self.depth - 1), (self.depth - 1, self.depth):
            rows = self.rows([Segment(self.pages[0], range(self.start + first, self.start + end))])
            qkv = self.inputs[first:end]
            found.append(self.kernels.attend(qkv, self.rotations, cache, rows, window))
        return torch.cat(found)

    def as_tree(self, window: int) -> Tensor:
        """As a path that has two wrong nodes stored before it, in a batch with another request."""
        path = list(range(self.start + 2, self.start + 2 + self.depth))
        branches = [[self.start], [self.start, self.start + 1]]
        branches += [path[: level + 1] for level in range(self.depth)]
        tree = Segment(self.pages[0], range(self.start, self.start), branches)
        rows = self.rows([Segment(self.pages[1], range(1)), tree])
        qkv = torch.cat([self.inputs[:3].flip(1), self.inputs])
        return self.kernels.attend(qkv, self.rotations, self.cache.clone(), rows, window)[3:]


class Draws(NamedTuple):
    logits: Tensor
    samplers: Samplers
    rows: SampledRows


_PENALTIES = {Option.REPETITION: 1.3, Option.FREQUENCY: 0.4, Option.PRESENCE: 0.6}
_SETTINGS: list[dict[Option, float]] = [
    {},
    {Option.TEMPERATURE: 1, Option.LOGPROBS: 1},
    {Option.TEMPERATURE: 2, Option.TOP_K: 7},
    {Option.TEMPERATURE: 1.5, Option.TOP_P: 0.6},
    {Option.TEMPERATURE: 2, Option.MIN_P: 0.2},
    {Option.ADJUSTED: 1, Option.MIN_LENGTH: 50, **_PENALTIES},
    {Option.ADJUSTED: 1, Option.TEMPERATURE: 1, Option.TOP_K: 30, Option.TOP_P: 0.9, **_PENALTIES},
]


def draws(dtype: torch.dtype, vocab: int, masked: bool) -> Draws:
    """Rows that use every sampling option between them, on the CPU. Their slots are reversed."""
    generator, count = torch.Generator().manual_seed(0), len(_SETTINGS)
    options = torch.zeros(count, len(Option), dtype=torch.float64)
    options[:, [Option.TOP_P, Option.REPETITION]] = 1
    for own, settings in zip(options, _SETTINGS, strict=True):
        for option, value in settings.items():
            own[option] = value

    def integers(end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=generator)

    logits, bias = torch.randn(2, count, vocab, generator=generator)
    counts, marks = integers(3, count, vocab).int(), integers(4, count, vocab).byte()
    samplers = Samplers(options, 2 * (integers(2**62, count) - 2**61), bias, counts, marks)
    drafts = torch.cat([logits.topk(2).indices, torch.full((count, 1), -1)], 1)
    allowed = integers(2, count, vocab).bool() if masked else None
    rows = SampledRows(torch.arange(count).flip(0), integers(50, count), drafts, allowed)
    return Draws((4 * logits).to(dtype), samplers, rows)
