"""Everything that an upload must pass before a worker sees it. Nothing here imports vLLM."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

_FLOATS = torch.float32, torch.bfloat16, torch.float16
_HEADER_BYTES = 2**20
_COPY_HEAD = "copy_head.weight"


class Refusal(Exception):
    """A request that is answered with this status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Slot:
    """The running drafter. Shapes are those of a checkpoint, before any sharding."""

    method: str
    draft_tokens: int
    taps: list[int]
    vocab_size: int
    target_vocab_size: int
    dtype: str
    config: dict[str, Any]
    tensors: dict[str, list[int]]  # an upload must bring every one
    shared: dict[str, list[int]]  # the target's own: an upload may hold copies, which go unused
    label: str | None = None

    @property
    def accepted(self) -> dict[str, list[int]]:
        return self.tensors | self.shared | {"t2d": [self.target_vocab_size]}

    @property
    def most_bytes(self) -> int:
        """The size of the largest upload that could fit."""
        sizes = {name: math.prod(shape) for name, shape in self.accepted.items()}
        return _HEADER_BYTES + sum(n * (8 if x in ("d2t", "t2d") else 4) for x, n in sizes.items())


def parse(body: bytes) -> dict[str, Tensor]:
    """An upload's tensors, by the names that a `Slot` uses."""
    try:
        found = load(body)
    except Exception as error:  # a dtype that torch lacks is a KeyError
        raise Refusal(400, f"the body is not a safetensors file ({error})") from error
    tensors = {
        name.removeprefix("model.").replace("midlayer.", "layers.0."): tensor
        for name, tensor in found.items()
    }
    if len(tensors) < len(found):
        raise Refusal(400, "it holds one weight under two names")
    return tensors


def check_upload(slot: Slot, body: bytes, sha256: str) -> None:
    if hashlib.sha256(body).hexdigest() != sha256.lower():
        raise Refusal(400, "the body does not have the stated sha256. Send it again")
    tensors = parse(body)
    _check_shapes(slot, tensors)
    for name, tensor in tensors.items():
        if name == "d2t":
            _check_vocabulary(tensor, slot.target_vocab_size)
        elif name != "t2d":
            _check_numbers(name, tensor, slot.dtype)


def _check_shapes(slot: Slot, tensors: Mapping[str, Tensor]) -> None:
    accepted = slot.accepted
    if _COPY_HEAD in tensors and _COPY_HEAD not in accepted:
        raise Refusal(
            400, "it has a copy head, and this server cannot copy. Export it with --format vllm"
        )
    faults = [f"it lacks {name}" for name in slot.tensors if name not in tensors]
    for name, tensor in sorted(tensors.items()):
        if name not in accepted:
            faults.append(f"the running drafter has no {name[:100]!r}")
        elif list(tensor.shape) != accepted[name]:
            faults.append(f"its {name} is {list(tensor.shape)}, not {accepted[name]}")
    if faults:
        raise Refusal(400, f"{'; '.join(faults[:3])}. A drafter of another shape needs a restart")


def _check_numbers(name: str, tensor: Tensor, dtype: str) -> None:
    if tensor.dtype not in _FLOATS:
        raise Refusal(400, f"its {name} is {tensor.dtype}, not float32, bfloat16 or float16")
    extremes = torch.stack(tensor.aminmax())  # NaN if any is
    if not extremes.to(getattr(torch, dtype)).isfinite().all():
        raise Refusal(400, f"its {name} is not finite in {dtype}")


def _check_vocabulary(d2t: Tensor, target_vocab_size: int) -> None:
    """vLLM scatters logits by these ids, and one out of range would stop the engine."""
    if d2t.dtype not in (torch.int32, torch.int64):
        raise Refusal(400, f"its d2t is {d2t.dtype}, not int32 or int64")
    tokens = d2t.long() + torch.arange(len(d2t))
    if tokens.min() < 0 or tokens.max() >= target_vocab_size:
        raise Refusal(400, f"its d2t names a token outside the target's {target_vocab_size}")
    if len(tokens.unique()) < len(tokens):
        raise Refusal(400, "its d2t names a token twice")
