"""Compile the Triton kernels to machine code for a GPU that is not there, through the real launch
path, at Llama-3.1-8B's sizes. Prints a line of JSON for each binary. A program of its own, since it
needs Triton without its interpreter.

    TRITON_INTERPRET=0 python -m tests.kernels.compile_cuda 90 [--dtype float16] [--all-tiles]
"""

import argparse
import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftloop.kernels.cuda import CudaKernels, checks, tuning
from draftloop.kernels.cuda.plan import Plan
from draftloop.kernels.reference import LayerWeights
from draftloop.kernels.rows import Rows, Segment
from draftloop.kernels.sampling import Option, SampledRows, Samplers

META, HIDDEN, INTERMEDIATE, VOCAB, HEADS = torch.device("meta"), 4096, 14336, 128256, (32, 8, 128)


def compile_only(capability):
    """Make every launch compile its kernel and no more. Returns the binaries, as they come."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, {}

    def record(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        assert kernel.asm["cubin"]
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = record
    return compiled


def table(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_everything(kernels, count, window, extras, vocab):
    """With `extras`, a layer has biases and head norms, and sampling has a grammar."""
    zeros = kernels.zeros
    shapes = (6144, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    qkv, out, gate_up, down = (kernels.pack(zeros(*shape)) for shape in shapes)
    layer = LayerWeights(zeros(HIDDEN), qkv, out, zeros(HIDDEN), gate_up, down, window=window)
    if extras:
        layer = layer._replace(qkv_bias=zeros(6144), q_norm=zeros(128), k_norm=zeros(128))
    branches = [range(1, 2 + level) for level in range(count - 1)]
    rows = Rows.of([Segment(range(count), range(1), branches)], META)
    cache, rotations = zeros(1, 2, 8, 256 * count, 128), table(256, 128, dtype=torch.float32)
    kernels.stack([layer], 1e-5)(zeros(count, HIDDEN), rotations, cache, rows)
    kernels.swiglu(zeros(count, 2 * INTERMEDIATE))
    kernels.move(cache, table(count, count), table(count, count))

    logits = kernels.pack(zeros(vocab, HIDDEN))(zeros(count, HIDDEN))
    tables = (table(4, vocab, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.uint8))
    samplers = Samplers(table(4, len(Option), dtype=torch.float64), table(4), *tables)
    allowed = table(count, vocab, dtype=torch.bool) if extras else None
    places = SampledRows(table(count), table(count), table(count, count), allowed)
    kernels.score(logits, kernels.sample(logits, samplers, places).tokens)


def describe(kernel):
    ptx = kernel.asm["ptx"]
    # The wait has to come before the first access to memory that an earlier kernel may be writing.
    first = re.search(r"griddepcontrol\.wait|\b(ld|st)\.global|cp\.async", ptx)[0]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "early": kernel.metadata.launch_pdl,
        "waits": first == "griddepcontrol.wait",
        "tensor_cores": "mma" in ptx,
        "fuses": kernel.metadata.enable_fp_fusion,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--all-tiles", action="store_true", help="also those that tuning tries")
    arguments = parser.parse_args()
    compiled = compile_only(arguments.capability)
    kernels = CudaKernels(META, getattr(torch, arguments.dtype))
    plans = [Plan()]
    if arguments.all_tiles:
        plans += [Plan((((HIDDEN, HIDDEN), (tile,)),)) for tile in tuning.PRODUCT_TILES]
        plans += [Plan((), (tile,), HEADS) for tile in tuning.ATTENTION_TILES]
    for plan in plans:
        kernels.plan = plan._replace(early=arguments.capability >= 90)
        for case in (1, 0, False), (3, 1, True), (16, 16, False), (256, 0, True):
            for vocab in VOCAB, checks.VOCAB:
                launch_everything(kernels, *case, vocab)
    for kernel in compiled.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main()
