"""Running the CUDA kernels' host code on tensors that have no data."""

import torch
from triton.runtime.jit import KernelInterface


def stub_launches(monkeypatch):
    """Make every Triton launch do nothing. Returns each one's name and grid, as they come.

    A launch still fails if its grid is not plain integers, or its tensors are on two devices.
    """
    launches = []

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            assert all(type(size) is int for size in grid)
            assert len({x.device for x in arguments if isinstance(x, torch.Tensor)}) == 1
            launches.append((kernel.fn.__name__, grid))

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    return launches
