"""Modules that train as plain PyTorch. `pack` converts them for inference with the kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from draftloop.kernels.quantized import Quantized, joined
from draftloop.kernels.reference import Kernels, Matrix


class Projection:
    """Linear maps that take the same input, run as one matrix."""

    def __init__(self, *parts: nn.Linear) -> None:
        self.parts = parts
        self.packed: Matrix | None = None
        self.bias: Tensor | None = None

    def pack(self, kernels: Kernels) -> None:
        self.packed = kernels.pack_any(joined([part.weight for part in self.parts]))
        if self.parts[0].bias is not None:
            biases = torch.cat([part.bias.data for part in self.parts])
            self.bias = biases.to(kernels.device, kernels.dtype)
        for part in self.parts:
            if isinstance(part.weight, Quantized):  # which is no parameter, so it would stay
                del part.weight
            part.to("meta")

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        if self.packed is not None:
            y = self.packed(x, add)
            return y if self.bias is None else y.add_(self.bias)
        if (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # once, and not for each part
        outputs = [part(x) for part in self.parts]
        y = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
        return y if add is None else add + y


class Block(nn.Module):
    # The reference operations follow their inputs' device, so one instance serves all training.
    kernels = Kernels(torch.device("cpu"), torch.float32)

    def pack(self, kernels: Kernels) -> None:
        self.requires_grad_(False)
        self.kernels = kernels
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.to(kernels.device))
        for member in [*vars(self).values(), *self.children()]:
            for part in member if isinstance(member, nn.ModuleList) else [member]:
                if isinstance(part, Block | Projection):
                    part.pack(kernels)

    def packed_parts(self) -> Iterator[object]:
        """What the kernels have made of its weights, and of those of the blocks within it."""
        for module in self.modules():
            owners = module, *(x for x in vars(module).values() if isinstance(x, Projection))
            yield from (vars(owner).get("packed") for owner in owners)
