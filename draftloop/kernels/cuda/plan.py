"""The choices that change the kernels' speed and leave their bits alone."""

import math
from bisect import bisect_left
from typing import NamedTuple

# A tile is chosen for each of these row counts. The last one also stands for any more.
PRODUCT_ROWS = (16, 32, 64, 128, 256, 512, 1024, 2048)
ATTENTION_ROWS = (256, 1024)


class ProductTile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    queries: int  # rows times the query heads of one KV head
    warps: int
    stages: int


class Plan(NamedTuple):
    """Tuned tiles, one for each row count above. The empty plan has one tile for every launch."""

    products: tuple[tuple[tuple[int, int], tuple[ProductTile, ...]], ...] = ()  # by weight shape
    attention: tuple[AttentionTile, ...] = ()
    heads: tuple[int, ...] = ()  # the heads, KV heads and head size that `attention` is for
    early: bool = False  # see `launch.follow`

    def product_tile(self, rows: int, outputs: int, inputs: int) -> ProductTile | None:
        """The tile of the tuned weight that is nearest in shape."""
        if not self.products:
            return None

        def distance(shape: tuple[int, int]) -> tuple[float, int]:
            return abs(math.log(max(outputs, 1) / shape[0])), abs(inputs - shape[1])

        _, tiles = min(self.products, key=lambda entry: distance(entry[0]))
        return tiles[bisect_left(PRODUCT_ROWS[: len(tiles) - 1], rows)]

    def attention_tile(self, rows: int, *heads: int) -> AttentionTile | None:
        if heads != self.heads:
            return None
        return self.attention[bisect_left(ATTENTION_ROWS[: len(self.attention) - 1], rows)]
