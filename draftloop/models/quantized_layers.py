"""The layers of a quantized checkpoint, read as eight-bit values and scales."""

from pathlib import Path

import torch
from torch import Tensor

from draftloop.kernels.quantized import Quantized, Weight
from draftloop.models.decoder import Size
from draftloop.models.quantization import Spans
from draftloop.models.spellings import respelled, spellings
from draftloop.models.weights import list_tensors

_VALUES = torch.int8, torch.float8_e4m3fn
_TWICE_FLOAT4 = [sign * x for sign in (1, -1) for x in (0, 1, 2, 3, 4, 6, 8, 12)]  # by their bits
_MX_GROUP = 32


class QuantizedLayers:
    """A tensor that is missing, or would be read wrongly, raises a ValueError with its name."""

    def __init__(self, files: list[Path], spans: Spans) -> None:
        self._stored = {respelled(key): x for key, x in list_tensors(files).items()}
        self._spans = spans

    def __contains__(self, name: object) -> bool:
        return any(f"{name}{suffix}" in self._stored for suffix in ("", "_packed", "_blocks"))

    def weight(self, name: str, size: Size) -> Weight:
        """Experts that are stored together come as one matrix. Floats come as they are."""
        if (blocks := self._read(f"{name}_blocks")) is not None:
            return _from_mxfp4(name, blocks, self._read(f"{name}_scales"), size)
        packed = self._read(f"{name}_packed")
        values = self._read(name) if packed is None else _unpacked(name, packed, size[-1])
        if values is None:
            raise ValueError(f"the weights lack the tensor {name}")
        if values.shape != size:
            raise ValueError(f"{name} is {tuple(values.shape)}, and its config says {size}")
        if values.is_floating_point() and values.itemsize > 1:
            return values.flatten(0, -2) if len(size) > 2 else values
        if values.dtype not in _VALUES or len(size) < 2:
            raise ValueError(f"{name} is {values.dtype}")
        return Quantized(values.flatten(0, -2), *self._scales(name, size))

    def _read(self, name: str) -> Tensor | None:
        key = min(self._stored.keys() & spellings(name), default=None)
        return None if key is None else self._stored[key].read()

    def _scales(self, name: str, size: Size) -> tuple[Tensor, int]:
        """[all outputs, groups], and how many inputs a group has."""
        stored = (self._read(name + suffix) for suffix in ("_scale_inv", "_scale"))
        scales = next((x for x in stored if x is not None), None)  # both multiply, despite a name
        if scales is None or not scales.is_floating_point():
            raise ValueError(f"{name} has no scales that are floats")
        *experts, outputs, inputs = size
        scales = scales.float().reshape(*scales.shape, *[1] * (len(size) - scales.dim()))
        rows = _span(outputs, scales.shape[-2], self._spans.outputs | {1})
        group = _span(inputs, scales.shape[-1], self._spans.inputs)
        if not (rows and group and list(scales.shape[:-2]) in (experts, [1] * len(experts))):
            raise ValueError(f"{name} is {size}, which scales of {tuple(scales.shape)} do not fit")
        by_output = scales[..., torch.arange(outputs) // rows, :]
        return by_output.expand(*experts, -1, -1).flatten(0, -2), group


def _span(length: int, scales: int, stated: set[int]) -> int | None:
    """How much of a `length` each of so many scales covers, if the config leaves one answer."""
    fitting = {length} if scales == 1 else {x for x in stated if -(-length // x) == scales}
    return fitting.pop() if len(fitting) == 1 else None


def _unpacked(name: str, words: Tensor, inputs: int) -> Tensor:
    """Each 32-bit word holds values from its low bits up, with half their range added."""
    bits = next((x for x in (4, 8) if words.shape[-1:] == (-(-inputs * x // 32),)), None)
    if bits is None or words.dtype != torch.int32:
        raise ValueError(f"{name}_packed does not hold {inputs} inputs of 4 or 8 bits")
    fields = (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)
    return (fields - 2 ** (bits - 1)).to(torch.int8).flatten(-2)[..., :inputs]


def _from_mxfp4(name: str, blocks: Tensor, exponents: Tensor | None, size: Size) -> Quantized:
    """gpt-oss's experts, whose `size` is [experts, inputs, outputs]. A byte has two, low first."""
    experts, inputs, outputs = size
    groups = experts, outputs, inputs / _MX_GROUP
    fits = exponents is not None and (exponents.shape, blocks.shape) == (groups, (*groups, 16))
    if exponents is None or not fits or {blocks.dtype, exponents.dtype} != {torch.uint8}:
        raise ValueError(f"{name}_blocks and its scales are not MXFP4 for a size of {size}")
    codes = torch.arange(256)
    pairs = torch.tensor(_TWICE_FLOAT4, dtype=torch.int8)[torch.stack([codes % 16, codes // 16], 1)]
    values = torch.cat([pairs[own.int()].view(outputs, inputs) for own in blocks])
    return Quantized(values, torch.exp2(exponents.flatten(0, 1).float() - 128), _MX_GROUP)
