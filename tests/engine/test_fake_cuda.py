"""Whole launches on fake CUDA tensors, at the sizes of an 8B model's layers.

A fake tensor refuses any read of its values, and any operation whose shape depends on them.
"""

import ctypes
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
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.target import Target

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels.cuda import CudaKernels
from tests.kernels.no_launches import stub_launches

CUDA = torch.device("cuda", 0)
SHAPE = replace(LLAMA_8B, layers=1, windows=(0,), context=512)
OPTIONS = {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 1, "logit_bias": {5: 1}}
GRAPHED = {
    "eagle3": {"layers": 2},
    "dflash": {"correction_rank": 16, "confidence": True},
    "hydra": {"copy": False},
    "medusa": {},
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


@pytest.fixture
def device_guard():
    """Indexing selects a tensor's device. A CPU build cannot, so CUDA borrows the CPU's guard."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own, guards[1] = guards[1], guards[1] or guards[0]
    yield
    guards[1] = own


@pytest.fixture
def fake_engine(monkeypatch, device_guard):
    stub_launches(monkeypatch)
    monkeypatch.setattr(torch.nn.Module, "to", moved)
    # These checks at start-up compare values.
    monkeypatch.setattr(DecoderLayer, "_compare", lambda *_: None)
    monkeypatch.setattr(graphs.VerifyGraphs, "compare", lambda *_: None)
    monkeypatch.setattr(graphs, "ROW_COUNTS", (32,))
    monkeypatch.setattr(engine_module, "stream_of", Stream)
    monkeypatch.setattr(engine_module, "device_bytes", lambda _: 80 * 2**30)
    source = RandomSource("fake", SHAPE, torch.device("cpu"))
    target = Target(source, EngineConfig(device="cpu"))
    target.check_runnable = lambda: None
    target.device, target.kernels = CUDA, CudaKernels(CUDA, torch.bfloat16)
    with FakeTensorMode(), torch.no_grad():
        source.tensor = lambda name: torch.empty(source._sizes[name], dtype=torch.bfloat16)
        engine = engine_module.Engine(target, EngineConfig(budget=7, kv_gib=0.01), recorder=Eager)
        assert engine.launcher.graphs_failure is None
        engine.launcher.on_device.record = None
        yield engine


def test_these_are_all_the_kinds_that_draft_on_the_device(target):
    trained = [kind for kind in KINDS.values() if kind.trainable]
    assert {kind.kind for kind in trained if kind(target).on_device} == set(GRAPHED)


@pytest.mark.parametrize("name", GRAPHED)
def test_a_launch_reads_nothing_back_and_its_graphs_depend_on_no_data(fake_engine, name):
    engine, launcher, kind = fake_engine, fake_engine.launcher, KINDS[name]
    drafter = kind(engine.target, kind.Config(**GRAPHED[name]))
    drafter.pack(engine.target.kernels)
    drafting, verifying = [], []
    launcher.on_device._grow = traced(launcher.on_device._grow, drafting)
    launcher.graphs.run = traced(launcher.graphs.run, verifying)

    for length, options in (40, {}), (9, OPTIONS | {"logprobs": 3, "prompt_logprobs": 2}):
        requests = [engine.request([n] * length, Sampling(**options), drafter) for n in range(2)]
        for request in requests:
            engine.add(request)
        for _ in range(2):  # a prefill, and then a draft, although no token has been read
            launched = launcher.launch(engine.scheduler.plan().work)
        assert launched.batch.nodes == [7, 7] and not any(r.answer for r in requests)
        for request in requests:
            engine.cancel(request)
    assert len(drafting) == 2 and drafting[0] == drafting[1]
    assert len(verifying) == 3 and verifying[0] == verifying[1] == verifying[2]


def test_the_same_trace_catches_a_host_read_and_a_shape_from_data(fake_engine):
    counts = fake_engine.launcher.slots.cached
    for fault in (counts.nonzero, counts.tolist, lambda: counts[counts > 0], lambda: counts[[1]]):
        with pytest.raises((RuntimeError, AssertionError)):
            traced(fault, [])()


def test_an_h100_gets_a_batch_to_match(fake_engine):
    assert fake_engine.limits == (256, 8192)
