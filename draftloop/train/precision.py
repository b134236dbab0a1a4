"""Mixed precision: float32 weights and sums, and bfloat16 products on a device that has them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from draftloop.drafters.parts.cpu_bfloat16 import cpu_bfloat16

# cuDNN's attention is left out: it plans anew for each shape, and every batch has its own.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def mixed_precision(device: torch.device, hidden: int) -> Iterator[None]:
    """`hidden` is the model's width."""
    if cpu_bfloat16(device, hidden):
        with torch.autocast("cpu", torch.bfloat16):
            yield
    elif device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(_ATTENTION):
            yield
    else:
        yield
