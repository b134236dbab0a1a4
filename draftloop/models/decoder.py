"""The native decoder: a model's layers between its embedding and its head."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from draftloop.kernels.quantized import Weight
from draftloop.kernels.reference import Kernels, Stack
from draftloop.kernels.rows import Rows
from draftloop.models.cache.states import StatePass
from draftloop.models.layers.block import Block
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.norm import RMSNorm
from draftloop.models.layers.recurrent import CONVOLUTION, RecurrentLayer
from draftloop.models.layers.shape import Shape
from draftloop.models.memory import return_free_memory

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
Size = tuple[int, ...]
Layer = DecoderLayer | RecurrentLayer


class Boundaries(Sequence[Tensor]):
    """A fused stack's input and outputs. On a CPU, making a view of each takes 1% of a pass."""

    def __init__(self, first: Tensor, rest: Sequence[Tensor]) -> None:
        self._first, self._rest = first, rest

    def __len__(self) -> int:
        return 1 + len(self._rest)

    def __getitem__(self, index: Any) -> Any:
        at = range(len(self))[index]
        return self._rest[at - 1] if at else self._first


class Decoder(Block):
    stack: Stack | None = None  # every layer in one call, if all are fused and share a rotary table
    exact: bool  # a row's result is the same, bit for bit, whatever else is in the batch
    graphable: bool  # a forward pass never reads the device from the host

    def __init__(self, shape: Shape, layers: Sequence[Layer], embedding_scale: float = 1.0) -> None:
        super().__init__()
        self.shape, self._layers, self._embedding_scale = shape, layers, embedding_scale
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(shape)

    def load(self, read: Callable[[str, Size], Weight], kernels: Kernels) -> None:
        """Read and pack a layer at a time, so that only one is ever in memory twice."""
        blocks: dict[str, Block] = {f"layers.{at}": x for at, x in enumerate(self._layers)}
        for prefix, block in (blocks | {"norm": self.norm}).items():
            load_block(block, f"model.{prefix}.", read, kernels)
            return_free_memory()
        self._join(kernels)

    def _join(self, kernels: Kernels) -> None:
        self.kernels = kernels
        attending = [x for x in self._layers if isinstance(x, DecoderLayer)]
        rotaries = [layer.rotary for layer in attending]
        tables = {x: x.table(self.shape.context).to(kernels.device) for x in set(rotaries)}
        self.rotations = [tables[rotary] for rotary in rotaries]  # of the layers that attend
        # Transformers and vLLM round Gemma's scale to the type of the activations.
        self._embedding_scale = (
            torch.tensor(self._embedding_scale, device="cpu").to(kernels.dtype).item()
        )
        parts = list(self.packed_parts())  # some state limits of their own
        self.exact = all(getattr(x, "exact", True) for x in (kernels, *parts))
        self.graphable = all(getattr(x, "graphable", True) for x in (kernels, *parts))
        fused = [layer for layer in attending if layer.stack]
        # A stack also has one epsilon and one set of sizes.
        kinds = {(x.rotary, x.self_attn.shape, x.mlp.sizes) for x in fused}
        if kernels.stack and len(kinds) == 1 and len(fused) == len(self._layers):
            self.stack = kernels.stack([x.weights() for x in fused], fused[0].input_layernorm.eps)

    def forward(
        self,
        x: Tensor,
        cache: Tensor,
        rows: Rows,
        windowed: Tensor | None = None,
        states: StatePass | None = None,
    ) -> Sequence[Tensor]:
        """The hidden states at every boundary, each [rows, hidden]. Boundary b follows b layers.

        Layers take the planes of `cache` in order, or of `windowed` if they have a window.
        """
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        if rows.embedded is not None:
            x = x.index_copy(0, rows.embedded[0], rows.embedded[1].to(x.dtype))
        if windowed is not None and not len(cache):
            cache, rows, windowed = windowed, cast(Rows, rows.windowed), None
        if self.stack is not None and windowed is None:
            return Boundaries(x, self.stack(x, self.rotations[0], cache, rows))
        boundaries, rotations = [x], iter(self.rotations)
        whole = iter(cache), rows
        recent = whole if windowed is None else (iter(windowed), rows.windowed)
        for layer in self._layers:
            if isinstance(layer, RecurrentLayer):
                boundaries.append(layer(boundaries[-1], states))
            else:
                planes, places = recent if layer.window else whole
                boundaries.append(layer(boundaries[-1], next(rotations), next(planes), places))
        return boundaries


def is_matrix(name: str, size: Size) -> bool:
    return len(size) > 1 and not name.endswith(("bias", CONVOLUTION))


def load_block(
    block: Block, prefix: str, read: Callable[[str, Size], Weight], kernels: Kernels
) -> None:
    """Give a block the weights whose names begin with `prefix`, and pack it."""
    for name, size in _sizes(block).items():
        _assign(block, name, read(prefix + name, size))
    block.pack(kernels)


def _assign(block: Block, name: str, weight: Weight) -> None:
    path, _, leaf = name.rpartition(".")
    owner = block.get_submodule(path)
    delattr(owner, leaf)
    setattr(owner, leaf, nn.Parameter(weight, False) if isinstance(weight, Tensor) else weight)


def _sizes(module: nn.Module, prefix: str = "") -> dict[str, Size]:
    return {name: tuple(x.shape) for name, x in module.state_dict(prefix=prefix).items()}


def tensor_sizes(shape: Shape, layers: Sequence[Layer] = ()) -> dict[str, Size]:
    """The size of each tensor in a checkpoint. Without `layers`, it has standard ones."""
    with torch.device("meta"):
        layers = layers or [DecoderLayer(shape) for _ in range(shape.layers)]
        sizes = _sizes(Decoder(shape, layers), "model.")
    return sizes | dict.fromkeys([EMBEDDING, HEAD], (shape.vocab, shape.hidden))
