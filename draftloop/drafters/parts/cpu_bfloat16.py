"""When a CPU trains with bfloat16 products, and the sizes that suit them.

oneDNN compiles such a product anew for each shape, which takes longer than running it. So a batch's
sizes are rounded up to a multiple of `GRAIN`, and later batches find their products compiled.
"""

import torch

GRAIN = 32
_NARROWEST = 256  # hidden size. Below it, casting and compiling cost more than the products save


def cpu_bfloat16(device: torch.device, hidden: int) -> bool:
    """Whether this is a CPU with bfloat16 in hardware, and a model is wide enough to gain by it."""
    if device.type != "cpu" or hidden < _NARROWEST or not torch.backends.mkldnn.is_available():
        return False
    return bool(torch.cpu._is_avx512_bf16_supported())  # every processor with AMX has it too


def rounded_up(size: int, grain: int) -> int:
    return size + -size % grain
