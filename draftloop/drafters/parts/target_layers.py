"""The target's own layers, for kinds that draft with them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.parts.attention import Heads, attend, rotated
from draftloop.drafters.parts.batch import Batch
from draftloop.errors import UserError
from draftloop.kernels.reference import Kernels, Matrix
from draftloop.models.decoder import load_block
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.target import Target


def need_plain_attention(target: Target, reason: str) -> None:
    """Refuse a target unless our decoder runs it, and each layer attends to the whole text."""
    source = target.source
    if source.refusal:
        cause = f"our engine cannot run this model: {source.refusal}"
    elif not source.native:
        cause = "this model runs on the transformers fallback"
    elif target.layout.recurrent:
        cause = "this model has recurrent layers"
    elif target.layout.windowed:
        cause = "this model has a sliding window"
    elif any(getattr(type(x), "attend", None) is not DecoderLayer.attend for x in source.layers()):
        cause = "this model's attention is not the standard one"
    else:
        return
    raise UserError(f"{source.name}: {reason}, and {cause}. Choose another kind.")


class _AsStored(Kernels):
    """Matrices that stay in the checkpoint's type, and pass gradients back to their inputs."""

    def pack(self, weight: Tensor) -> Matrix:
        stored = weight.to(self.device)

        def product(x: Tensor, add: Tensor | None = None) -> Tensor:
            mixed = (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(x.device.type)
            y = F.linear(x, stored if mixed else stored.to(x.dtype))
            return y if add is None else add + y

        return product


class FrozenLayers:
    """The target's layers from `first` on, to train through. They are in no checkpoint."""

    def __init__(self, target: Target, first: int, positions: int) -> None:
        self._shape, kernels = target.shape, _AsStored(target.device, torch.float32)
        self._layers: list[Any] = list(target.source.layers()[first:])
        for at, layer in enumerate(self._layers, first):
            load_block(layer, f"model.layers.{at}.", target.source.weight, kernels)
        self._rotations = target.shape.rotary.table(positions).to(target.device)

    def __call__(self, batch: Batch, text: Tensor, x: Tensor) -> Tensor:
        """The last layer's output for `x`, [rows, slots, hidden], given the text rows' inputs.

        A row's slots stand at its root and at the positions after it, and see the text before it.
        """
        assert batch.tiles and batch.text_tiles
        (rows, slots, _), shape = x.shape, self._shape
        tiles = batch.tiles._replace(roots=batch.tiles.roots - 1)
        positions = batch.positions[batch.roots, None] + torch.arange(slots, device=x.device)
        along, ahead = self._rotations[batch.positions], self._rotations[positions.flatten()]
        x = x.flatten(0, 1)
        for layer in self._layers:
            seen = rotated(layer.project(text), shape, along)
            if layer is not self._layers[-1]:
                text = layer.finish(attend(seen.queries[:, None], seen, [], batch.text_tiles), text)
            heads = [y.unflatten(0, (rows, slots)) for y in rotated(layer.project(x), shape, ahead)]
            own = [Heads(*slot) for slot in zip(*(y.unbind(1) for y in heads), strict=True)]
            x = layer.finish(attend(heads[0], seen, own, tiles), x)
        return x.unflatten(0, (rows, slots))
