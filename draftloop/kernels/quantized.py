"""Eight-bit weights. They stay eight-bit in memory, and a product widens them as it goes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_GRAIN = 16  # a group is a multiple of this many inputs, unless it is the whole row
_GROUP = 64  # of `quantize`, whose scales then add a sixteenth to the size
_ROWS = 1024  # that `quantize` holds in float32 at once


@dataclass(frozen=True)
class Quantized:
    """A matrix in which each weight is a value times its group's scale, in float32."""

    values: Tensor  # [outputs, inputs], int8 or float8_e4m3fn
    scales: Tensor  # [outputs, groups], float32
    group: int  # how many inputs in a row share a scale. The last group may have fewer

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def widened(self) -> Tensor:
        outputs, inputs = self.shape
        groups = F.pad(self.values.float(), (0, -inputs % self.group)).view(outputs, -1, self.group)
        return groups.mul_(self.scales[..., None]).flatten(1)[:, :inputs]

    def chunk(self, count: int) -> list["Quantized"]:
        parts = zip(self.values.chunk(count), self.scales.chunk(count), strict=True)
        return [Quantized(values, scales, self.group) for values, scales in parts]


Weight = Tensor | Quantized


def quantize(weight: Tensor) -> Quantized:
    """Round to the nearest int8, with each group's largest weight at 127 or -127."""
    inputs = weight.shape[1]
    group, parts = min(_GROUP, inputs), []
    for rows in weight.split(_ROWS):
        groups = F.pad(rows.float(), (0, -inputs % group)).view(len(rows), -1, group)
        scales = (groups.abs().amax(2) / 127).clamp(min=1e-30)
        values = (groups / scales[..., None]).round_().to(torch.int8)
        parts.append(Quantized(values.flatten(1)[:, :inputs], scales, group))
    return _joined(parts)


def joined(parts: Sequence[Weight]) -> Weight:
    """One matrix, with each part's rows in turn. Raises a ValueError unless they are alike."""
    floats = [part.data for part in parts if isinstance(part, Tensor)]
    if len(floats) == len(parts):
        return torch.cat(floats)
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if floats or len({(part.dtype, part.group) for part in quantized}) > 1:
        raise ValueError("matrices that run as one are not all quantized in the same way")
    return _joined(quantized)


def _joined(parts: Sequence[Quantized]) -> Quantized:
    values, scales = torch.cat([x.values for x in parts]), torch.cat([x.scales for x in parts])
    return Quantized(values, scales, parts[0].group)


class WideningMatrix:
    """The reference product, which widens the whole matrix for each call."""

    exact = False  # as in `Kernels`

    def __init__(self, weight: Quantized, device: torch.device) -> None:
        values, scales = weight.values.to(device), weight.scales.to(device)
        self._weight = replace(weight, values=values, scales=scales)

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        product = F.linear(x, self._weight.widened().to(x.dtype))
        return product if add is None else add + product
