"""Whole launches on fake CUDA tensors, at the sizes of an 8B model's layers.

A fake tensor refuses any read of its values, and any operation whose shape depends on them.
This is a process of its own: it patches PyTorch, which can also crash when it frees fake tensors.
"""

import ctypes
import gc
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draftloop.check.random_models import LLAMA_8B, RandomSource
from draftloop.drafters.kinds import KINDS
from draftloop.engine import engine as engine_module
from draftloop.engine import graphs
from draftloop.engine.config import EngineConfig
from draftloop.engine.graphs import Eager
from draftloop.engine.options import Sampling
from draftloop.engine.stream import Stream
from draftloop.kernels.cuda import CudaKernels
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.target import Target
from tests.kernels.no_launches import stub_launches

CUDA = torch.device("cuda", 0)
SHAPE = replace(LLAMA_8B, layers=1, windows=(0,), context=512)
OPTIONS = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 1, "logit_bias": {5: 1}}
GRAPHED = {
    "eagle3": {"layers": 2},
    "dflash": {"correction_rank": 16, "confidence": True},
    "hydra": {"copy": False, "short_range": 3},
    "medusa": {"adapter": True, "attention_layers": 1},
    "gumiho": {},
    "dflash:path": {"path_width": 256, "passes": 2},
}


class Trace(TorchDispatchMode):
    """The operations within it, with their results' shapes. A graph can hold no host tensor."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        tensors = [x for x in tree_leaves([arguments, result]) if isinstance(x, torch.Tensor)]
        on_device = all(getattr(x, "fake_device", None) == CUDA for x in tensors)
        assert on_device, f"{operation} has a host tensor"
        if operation.namespace == "aten":
            self.operations.append((operation, [x.shape for x in tensors]))
        return result


def traced(function, traces):
    def tracing(*arguments, **options):
        with Trace() as trace:
            result = function(*arguments, **options)
        traces.append(trace.operations)
        return result

    return tracing


def moved(module, *where):
    """`Module.to`, which cannot move fake parameters."""
    for name, weight in list(module.named_parameters(recurse=False)):
        setattr(module, name, torch.nn.Parameter(weight.to(*where), requires_grad=False))
    return module


def lend_cuda_a_device_guard():
    """Indexing selects a tensor's device. A CPU build cannot, so CUDA borrows the CPU's guard."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]


def fake_target():
    stub_launches(pytest.MonkeyPatch())
    torch.nn.Module.to, graphs.ROW_COUNTS = moved, (32,)
    DecoderLayer._compare = graphs.VerifyGraphs.compare = lambda *_: None  # they compare values
    engine_module.stream_of, engine_module.device_bytes = Stream, lambda _: 80 * 2**30
    source = RandomSource("fake", SHAPE, torch.device("cpu"))
    source.tensor = lambda name: torch.empty(source._sizes[name], dtype=torch.bfloat16)
    target = Target(source, EngineConfig(device="cpu"))
    target.device, target.kernels = CUDA, CudaKernels(CUDA, torch.bfloat16)
    target.check_runnable = lambda: None
    return target


def launches(target, name):
    """Two batches that differ in lengths and options, each prefilled and then drafted for."""
    config, kind = EngineConfig(budget=7, kv_gib=0.01), KINDS[name.partition(":")[0]]
    engine = engine_module.Engine(target, config, recorder=Eager)
    launcher, drafter = engine.launcher, kind(target, kind.Config(**GRAPHED[name]))
    drafter.pack(target.kernels)
    drafting, verifying, nodes = [], [], []
    launcher.on_device.record = None
    launcher.on_device._grow = traced(launcher.on_device._grow, drafting)
    launcher.graphs.run = traced(launcher.graphs.run, verifying)
    for length, options in (40, {}), (9, OPTIONS | {"logprobs": 3, "prompt_logprobs": 2}):
        requests = [engine.request([n] * length, Sampling(**options), drafter) for n in range(2)]
        for request in requests:
            engine.add(request)
        nodes += [launcher.launch(engine.scheduler.plan().work).batch.nodes for _ in range(2)]
        for request in requests:
            engine.cancel(request)
    return {"nodes": nodes, "drafting": drafting, "verifying": verifying, "limits": engine.limits}


def refused(fault):
    try:
        traced(fault, [])()
    except (RuntimeError, AssertionError):
        return True
    return False


if __name__ == "__main__":
    gc.disable()
    lend_cuda_a_device_guard()
    target = fake_target()
    with FakeTensorMode(), torch.no_grad():
        found, x = {name: launches(target, name) for name in GRAPHED}, target.kernels.zeros(4)
        faults = x.nonzero, x.tolist, lambda: x[x > 0], lambda: x[[1]], x.neg
        print(json.dumps(found | {"refused": [*map(refused, faults)]}, default=str), flush=True)
    os._exit(0)
