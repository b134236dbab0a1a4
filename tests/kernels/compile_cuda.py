"""Compile the Triton kernels to machine code for a GPU that is not there, through the real launch
path. Prints each kernel's name and shared memory. A program of its own, since it needs Triton
without its interpreter."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftloop.kernels.cuda import CudaKernels
from draftloop.kernels.rows import Rows, Segment


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, {}

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    kernels = CudaKernels(torch.device("cpu"), torch.bfloat16)
    for count, window in (1, 0), (3, 1), (16, 16), (256, 0):
        rows = Rows.of([Segment(range(count), range(count))], kernels.device)
        cache, rotations = kernels.zeros(2, 8, 256, 128), torch.zeros(256, 128)
        kernels.attend(kernels.zeros(count, 48 * 128), rotations, cache, rows, window)
        kernels.rms_norm(kernels.zeros(count, 4096), kernels.zeros(4096), 1e-5)
        kernels.swiglu(kernels.zeros(count, 2 * 14336))
    for kernel in compiled.values():
        print(kernel.name, kernel.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
