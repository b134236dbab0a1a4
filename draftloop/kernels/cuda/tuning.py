"""Finding the fastest tiles on this device, among those that give the usual tile's bits."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from draftloop.kernels.cuda import CudaKernels, Part, attention, product, timing
from draftloop.kernels.cuda.plan import (
    ATTENTION_ROWS,
    PRODUCT_ROWS,
    AttentionTile,
    Plan,
    ProductTile,
)
from draftloop.kernels.cuda.probes import Context, Continuation, Noise, product_bits, weight_shapes
from draftloop.kernels.cuda.product import ExactMatrix
from draftloop.kernels.cuda.stack import FusedStack
from draftloop.kernels.reference import LayerWeights, Sizes
from draftloop.kernels.rows import Segment

log = logging.getLogger(__name__)
Choice = TypeVar("Choice")

# With few rows a product streams its weight. As sums are not split, only narrow tiles make enough
# programs for that, and each needs many bytes in flight.
PRODUCT_TILES = (
    ProductTile(16, 32, 256, 4, 4),
    ProductTile(16, 16, 256, 2, 5),
    ProductTile(16, 64, 128, 4, 4),
    ProductTile(32, 32, 256, 4, 4),
    ProductTile(32, 64, 128, 4, 4),
    ProductTile(64, 32, 128, 4, 5),
    ProductTile(64, 64, 128, 4, 4),
    ProductTile(64, 128, 64, 4, 4),
    ProductTile(128, 64, 64, 4, 5),
    ProductTile(128, 128, 64, 4, 3),
    ProductTile(128, 128, 64, 8, 4),
    ProductTile(128, 256, 64, 8, 4),
    ProductTile(128, 256, 64, 8, 3),
)
ATTENTION_TILES = (AttentionTile(16, 4, 3), AttentionTile(64, 4, 3), AttentionTile(128, 8, 3))
_UNCACHED_BYTES = 2**28  # weights are timed in copies that add up to this, so L2 does not hold them
_MOST_COPIES = 8
_STREAMS = 8  # on which attention is timed for decoding


def tune(kernels: CudaKernels, sizes: Sizes) -> Plan:
    """The fastest plan for a model of these sizes. Float32 has no tensor cores to tune for."""
    if kernels.dtype.itemsize != 2:
        return Plan()
    before = kernels.plan
    try:
        # This comes first because it changes every binary, and compiling is most of the time.
        early = can_launch_early(kernels.device) and _early_is_faster(kernels, sizes)
        shapes = dict.fromkeys(weight_shapes(sizes) if Part.PRODUCT in kernels.parts else ())
        products = tuple((shape, _product_tiles(kernels, shape, early)) for shape in shapes)
        heads = sizes.heads, sizes.kv_heads, sizes.head_dim
        return Plan(products, _attention_tiles(kernels, sizes, heads, early), heads, early)
    finally:
        kernels.plan = before


def can_launch_early(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _admitted(
    usual: Choice, others: Iterable[Choice], run: Callable[[Choice], Tensor]
) -> list[Choice]:
    """`usual`, and those of the others that run on this device and give its bits."""
    expected, admitted = run(usual), [usual]
    for choice in others:
        try:
            if torch.equal(run(choice), expected):
                admitted.append(choice)
            else:
                log.info("%s gives other bits on this device.", choice)
        except torch.OutOfMemoryError:
            raise  # which says nothing about this choice
        except Exception as error:  # too little shared memory, a failed compilation
            log.info("%s does not run on this device: %s", choice, error)
    return admitted


def weight_copies(noise: Noise, shape: tuple[int, int]) -> list[Tensor]:
    """Enough weights of one shape that, used in turn, each comes from the device's memory."""
    count = min(_MOST_COPIES, -(-_UNCACHED_BYTES // (2 * shape[0] * shape[1])))
    return [noise(*shape, scale=shape[1] ** -0.5) for _ in range(count)]


def _product_tiles(
    kernels: CudaKernels, shape: tuple[int, int], early: bool
) -> tuple[ProductTile, ...]:
    noise = Noise(kernels)
    weights, x = weight_copies(noise, shape), noise(PRODUCT_ROWS[-1], shape[1])

    def matrix(tile: ProductTile, weight: Tensor = weights[0]) -> ExactMatrix:
        return ExactMatrix(weight, Plan(((shape, (tile,)),), early=early))

    def multiply(tile: ProductTile, rows: int) -> None:
        for weight in weights:
            matrix(tile, weight)(x[:rows])

    def fastest(rows: int) -> ProductTile:
        fitting = [tile for tile in tiles if min(rows // 4, 64) <= tile.rows <= max(rows, 64)]
        return min(
            fitting, key=lambda t: timing.seconds(partial(multiply, t, rows), kernels.device)
        )

    usual = product.usual_tile(kernels.dtype)
    tiles = _admitted(usual, PRODUCT_TILES, lambda tile: product_bits(matrix(tile), x[:256]))
    return tuple(map(fastest, PRODUCT_ROWS))


def _attention_tiles(
    kernels: CudaKernels, sizes: Sizes, heads: tuple[int, ...], early: bool
) -> tuple[AttentionTile, ...]:
    probe, length = Continuation(kernels, sizes), ATTENTION_ROWS[-1]
    context = Context(kernels, sizes, length, sequences=_STREAMS)

    def bits(tile: AttentionTile) -> Tensor:
        kernels.plan = Plan((), (tile,), heads, early)
        return torch.cat([probe.as_text(0), probe.as_tree(0)])

    def fastest(segments: list[Segment]) -> AttentionTile:
        rows = context.rows(segments)
        inputs = context.qkv(len(rows.slots)), context.rotations, context.cache, rows, 0

        def seconds(tile: AttentionTile) -> float:
            plan = Plan((), (tile,), heads, early)
            work = partial(attention.attend, *inputs, plan)
            return timing.seconds(lambda: [work() for _ in range(_MOST_COPIES)], kernels.device)

        return min(tiles, key=seconds)

    tiles = _admitted(attention.usual_tile(sizes.head_dim, kernels.dtype), ATTENTION_TILES, bits)
    decoding = [Segment(pages, range(length - 8, length)) for pages in context.pages]
    return fastest(decoding), fastest([Segment(context.pages[0], range(length))])


def _early_is_faster(kernels: CudaKernels, sizes: Sizes) -> bool:
    """Whether a graph of layers gives the same bits with early launches, and gives them sooner."""
    noise, context = Noise(kernels), Context(kernels, sizes, 512)
    weights = [noise(*shape, scale=shape[1] ** -0.5) for shape in weight_shapes(sizes)]
    x, gain = noise(8, sizes.hidden), noise(sizes.hidden)
    rows = context.rows([Segment(context.pages[0], range(context.length - 8, context.length))])

    def layers(choice: Plan) -> Callable[[], Tensor]:
        kernels.plan = choice
        qkv, out, gate_up, down = map(kernels.pack, weights)
        stack = FusedStack(kernels, [LayerWeights(gain, qkv, out, gain, gate_up, down)] * 4, 1e-5)
        cache = context.cache.repeat(4, 1, 1, 1, 1)
        return lambda: stack(x, context.rotations, cache, rows)[-1]

    plans = _admitted(
        Plan(), [Plan(early=True)], lambda p: timing.replayed(layers(p), kernels.device)
    )
    return min(plans, key=lambda choice: timing.seconds(layers(choice), kernels.device)).early
