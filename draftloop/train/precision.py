"""Mixed precision: float32 weights and sums, and bfloat16 products on a GPU that has them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    if device.type != "cuda" or not torch.cuda.is_bf16_supported(including_emulation=False):
        yield
        return
    # cuDNN's attention is left out: it plans anew for each shape, and every batch has its own.
    with (
        torch.autocast("cuda", torch.bfloat16),
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ):
        yield
