"""What a GPU asks of the kernels: that they compile for it, and never read it from the host."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from draftloop.kernels.reference import LayerWeights
from draftloop.kernels.sampling import Option, SampledRows, Samplers
from tests.processes import ROOT

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels.cuda import CudaKernels
from tests.kernels.no_launches import stub_launches

COMPILING = os.environ | {"TRITON_INTERPRET": "0"}
LAYER = "_rms_norm _product _place _far _near _product _rms_norm _product _product".split()  # noqa: SIM905


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_each_kernel_compiles_once_for_any_batch_and_fits_the_device(capability, tmp_path):
    command = [sys.executable, "-m", "tests.kernels.compile_cuda", str(capability)]
    environment = COMPILING | {"TRITON_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output(command, env=environment, cwd=ROOT, text=True).splitlines()
    binaries = list(map(json.loads, lines))

    def having(quality):
        return {binary["name"] for binary in binaries if binary[quality]}

    names = sorted(binary["name"] for binary in binaries)
    assert names == sorted({*LAYER, "_swiglu", "_move", "_sample", "_score"})
    assert max(x["shared"] for x in binaries) <= 99 * 1024  # the least of any GPU with bfloat16
    assert max(x["tensor_memory"] for x in binaries) <= 512
    assert having("tensor_cores") == {"_product", "_far", "_near"} and not having("fuses")
    assert having("early") == having("waits") == ({*LAYER, "_swiglu"} if capability > 80 else set())


def test_a_pass_on_fake_cuda_tensors_reads_nothing_back_and_takes_few_launches(monkeypatch):
    """A fake tensor refuses a read of its values, and an operation whose shape depends on them."""
    launches, device = stub_launches(monkeypatch), torch.device("cuda", 0)
    kernels, count, vocab = CudaKernels(device, torch.bfloat16), 24, 128256

    def table(*shape, dtype=torch.int64):
        return torch.empty(shape, dtype=dtype, device=device)

    with FakeTensorMode():
        shapes = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (vocab, 4096)
        qkv, out, gate_up, down, head = (kernels.pack(kernels.zeros(*x)) for x in shapes)
        gain, norm = kernels.zeros(4096), kernels.zeros(128)
        layer = LayerWeights(gain, qkv, out, gain, gate_up, down, q_norm=norm, k_norm=norm)
        column, paths = table(count), table(count, 16)
        places = dict.fromkeys(["positions", "slots", "prefix", "owner", "rank"], column)
        rows = SimpleNamespace(**places, branch=paths, pages=table(9, 512))  # with no `spans`
        cache, rotations = kernels.zeros(1, 2, 8, 1024, 128), table(8192, 128, dtype=torch.float32)
        [x] = kernels.stack([layer], 1e-5)(kernels.zeros(count, 4096), rotations, cache, rows)
        logits = head(x)
        tables = (table(9, vocab, dtype=x) for x in (torch.float32, torch.int32, torch.uint8))
        samplers = Samplers(table(9, len(Option), dtype=torch.float64), table(9), *tables)
        allowed = table(count, vocab, dtype=torch.bool)
        tokens, _ = kernels.sample(logits, samplers, SampledRows(column, column, paths, allowed))
        scores = kernels.score(logits, tokens)
        kernels.move(cache, paths, paths)
    assert [name for name, _ in launches] == [*LAYER, "_product", "_sample", "_score", "_move"]
    assert (scores.top.shape, scores.top.device) == ((count, 20), device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_check_passes_on_the_gpu():
    printed = subprocess.check_output([sys.executable, "-m", "draftloop.check"], env=COMPILING)
    assert b"skipped" not in printed
