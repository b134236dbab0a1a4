"""A module that trains as plain PyTorch, and only infers once `pack` has given it to kernels."""

import torch
from torch import nn

from draftloop.kernels.reference import Kernels
from draftloop.models.layers.projection import Projection


class Block(nn.Module):
    # The reference operations follow their inputs' device, so one instance serves all training.
    kernels = Kernels(torch.device("cpu"), torch.float32)

    def pack(self, kernels: Kernels) -> None:
        self.requires_grad_(False)
        self.kernels = kernels
        for member in [*vars(self).values(), *self.children()]:
            for part in member if isinstance(member, nn.ModuleList) else [member]:
                if isinstance(part, Block | Projection):
                    part.pack(kernels)
