"""The mixture of experts in a target's MTP head, which its drafters borrow and do not train."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from draftloop.kernels.reference import Kernels
from draftloop.models.decoder import load_block
from draftloop.models.layers.block import Block
from draftloop.models.mtp import MtpHead
from draftloop.models.target import Target

# By whether it trains. It can be as large as a small model, so all versions share it.
_LOADED: WeakKeyDictionary[Target, dict[bool, Block]] = WeakKeyDictionary()


class FrozenMixture(Block):
    """It has no weights of its own, so no checkpoint holds it. Gradients pass through it."""

    prefix = "layers.0.mlp."  # of its tensors' names in the head

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self._packed = target, False

    def pack(self, kernels: Kernels) -> None:
        super().pack(kernels)
        self._packed = True
        self._mixture()  # now, so that no stream waits for it

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        mixture = self._mixture()
        with torch.autocast(x.device.type, enabled=False):
            return residual + mixture(x.to(mixture.kernels.dtype)).to(residual.dtype)

    def _mixture(self) -> Block:
        target, trains = self.target, not self._packed
        loaded = _LOADED.setdefault(target, {})
        if trains not in loaded:
            head = MtpHead(target.source)
            dtype = torch.float32 if target.device.type == "cpu" else target.source.dtype
            kernels = Kernels(target.device, dtype) if trains else self.kernels
            mixture = head.layer().mlp
            load_block(mixture, self.prefix, head.tensor, kernels)
            loaded[trains] = mixture
        return loaded[trains]
