"""The CUDA path with no GPU: in Triton's interpreter, through its compiler, and on meta tensors."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from draftloop.check.drafters import Knowing
from draftloop.check.random_models import LLAMA_8B, RandomSource, largest_that_fits, parameters
from draftloop.drafters.trained.eagle3 import Eagle3
from draftloop.engine.config import EngineConfig
from draftloop.engine.engine import Engine
from draftloop.kernels import choose
from draftloop.kernels.reference import Kernels, Sizes
from draftloop.kernels.rows import Rows, Segment
from draftloop.models import graphs
from draftloop.models.cache.pages import new_cache
from draftloop.models.target import Target
from draftloop.registry.checkpoint import load_drafter
from tests import tiny
from tests.processes import ROOT

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels.cuda import CudaKernels, attention, pointwise

CPU, META = torch.device("cpu"), torch.device("meta")
COMPILING = os.environ | {"TRITON_INTERPRET": "0"}


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter takes milliseconds for each."""
    monkeypatch.setattr(attention, "_MOST_SPLITS", 2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "dtype"),
    [
        (4, 2, 16, 0, torch.float32),
        (7, 1, 24, 0, torch.float32),
        (1, 1, 128, 3, torch.float32),
        (4, 1, 16, 70, torch.float16),
    ],
)
def test_attention_over_a_cache_trees_and_scattered_pages_matches_the_reference(
    heads, kv_heads, dim, window, dtype
):
    noise = torch.Generator().manual_seed(0)
    tree = [[126], [127], [126, 128], [127, 129], [126, 128, 130], [126, 128, 130, 131]]
    segments = [
        Segment([5, 1, 9, 12, 3, 14, 8, 10, 2], range(125, 126), tree),
        Segment([7, 0], range(9, 20)),
        Segment([4], range(3, 3), [[3], [3, 5], [4]]),  # as a drafter grows its tree
    ]
    rows = Rows.of(segments, CPU)
    qkv = torch.randn(len(rows.slots), (heads + 2 * kv_heads) * dim, generator=noise).to(dtype)
    cache = torch.randn(2, kv_heads, 15 * 16, dim, generator=noise).to(dtype)
    rotations, exact = torch.randn(140, dim, generator=noise) / 2, cache.float().clone()
    expected = Kernels(CPU, torch.float32).attend(qkv.float(), rotations, exact, rows, window)
    found = CudaKernels(CPU, dtype).attend(qkv, rotations, cache, rows, window)
    assert choose.relative_error(found, expected) <= choose.rounding(dtype)
    assert choose.relative_error(cache, exact) <= choose.rounding(dtype)


def test_the_start_up_comparison_passes_and_switches_a_wrong_kernel_off(monkeypatch, caplog):
    sizes = Sizes(48, 1100, 2, 1, 16)
    monkeypatch.setattr(choose, "_fast_path", lambda *_: CudaKernels(CPU, torch.float16))
    assert choose.choose_kernels(CPU, torch.float16, sizes).name == "cuda"
    monkeypatch.setattr(attention, "attend", lambda qkv, *_: qkv[:, :32])
    with caplog.at_level(logging.WARNING):
        assert choose.choose_kernels(CPU, torch.float16, sizes).name == "reference"
    assert "its attention differs" in caplog.text


def test_bfloat16_rounding_alone_does_not_fail_that_comparison():
    choose.compare(Kernels(CPU, torch.bfloat16), LLAMA_8B.sizes)


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_once_for_any_rows_and_fits_shared_memory(capability, tmp_path):
    command = [sys.executable, "-m", "tests.kernels.compile_cuda", str(capability)]
    environment = COMPILING | {"TRITON_CACHE_DIR": str(tmp_path)}
    lines = subprocess.check_output(command, env=environment, cwd=ROOT, text=True).splitlines()
    names, shared = zip(*map(str.split, lines), strict=True)
    assert sorted(names) == ["_attend", "_merge", "_rms_norm", "_rotate_and_store", "_swiglu"]
    assert max(map(int, shared)) <= 99 * 1024  # the least of any GPU with bfloat16


class Rerun:
    """In place of a graph: like one, it reads and fills the tensors that it first had."""

    def __call__(self, function):
        outputs = function()
        return lambda: [old.copy_(new) for old, new in zip(outputs, function(), strict=True)]


@pytest.fixture
def interpreted(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "ROW_COUNTS", (1, 8))
    monkeypatch.setattr(graphs, "Recorder", Rerun)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    target = tiny.load(tiny.write_target(tmp_path, num_hidden_layers=1, **heads))
    target.kernels = CudaKernels(CPU, torch.float32)
    return target


def test_padded_graphs_give_the_plain_text_across_a_swap_to_other_taps(interpreted, tmp_path):
    prompts, sampling = [[*range(13)], [9, 8]], tiny.greedy(5)
    expected = [request.text for request in tiny.run(tiny.load(tmp_path), prompts, sampling)]
    eagle3 = Eagle3(interpreted, Eagle3.Config(taps=(0, 1), min_gain=9))
    eagle3.pack(interpreted.kernels)
    engine = Engine(interpreted, EngineConfig(budget=2))
    assert engine.runner.graphs
    for drafter in (Knowing(interpreted, expected), eagle3):
        requests = [engine.request(prompt, sampling, drafter) for prompt in prompts]
        list(engine.run(requests))
        assert [request.text for request in requests] == expected
        assert all(request.drafted for request in requests)


def test_a_graph_that_replays_stale_rows_is_switched_off(interpreted, monkeypatch, caplog):
    monkeypatch.setattr(Rerun, "__call__", lambda _, function: function().copy)
    with caplog.at_level(logging.WARNING):
        assert Engine(interpreted, EngineConfig()).runner.graphs is None
    assert "CUDA graphs are off" in caplog.text


class Launch:
    def __getitem__(self, grid):
        assert all(isinstance(size, int) for size in grid)
        return self

    def __call__(self, *arguments, **options):
        assert {x.device for x in arguments if isinstance(x, torch.Tensor)} == {META}


@pytest.mark.parametrize("kernels", [Kernels, CudaKernels])
def test_a_pass_of_an_8b_model_stays_on_its_device_and_reads_nothing_back(kernels, monkeypatch):
    """The meta device refuses both a tensor from another device and a read of a value."""
    for name in ("_rotate_and_store", "_attend", "_merge", "_rms_norm", "_swiglu"):
        monkeypatch.setattr(attention if hasattr(attention, name) else pointwise, name, Launch())
    monkeypatch.setattr(graphs, "ROW_COUNTS", (8,))
    monkeypatch.setattr(graphs, "Recorder", Rerun)
    monkeypatch.setattr(graphs.Graphs, "compare", lambda *_: None)
    source = RandomSource("8B", largest_that_fits(LLAMA_8B, 5 * 2**30), CPU)
    source.tensor = lambda name: torch.empty(source._sizes[name], device=META).bfloat16()
    target = Target(source, EngineConfig(device="cpu"))
    target.device, target.kernels = META, kernels(META, torch.bfloat16)
    runner = target.runner(new_cache(target.shape, target.shape.layers, 2, target.kernels))
    logits, _ = runner.forward([*range(7)], [Segment([0], range(5), [[5], [5, 6]])], [4, 5, 6])
    assert (logits.device, logits.dtype, logits.shape) == (META, torch.bfloat16, (3, 128256))
    assert bool(runner.graphs) == kernels.graphable
    assert (parameters(LLAMA_8B), target.shape.layers) == (8_030_261_248, 2)


def test_a_step_in_bfloat16_makes_no_tensor_on_the_default_device(target_folder, checkpoint):
    """With the default set to meta, a tensor that is made without naming its device is empty."""
    target = tiny.load(target_folder)
    target.kernels = Kernels(CPU, torch.bfloat16)
    drafter = load_drafter(checkpoint, target)
    drafter.pack(target.kernels)
    engine = Engine(target, EngineConfig(budget=4, rule="rejection"))
    shaping = {"temperature": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "logit_bias": {1: 1}}
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "min_tokens": 3}
    options = [
        {},
        {"logprobs": 1, "prompt_logprobs": 1, "stop_token_ids": (0,)} | shaping | penalties,
    ]
    requests = [engine.request([*range(40)], tiny.greedy(20, **o), drafter) for o in options]
    with META:
        list(engine.run(requests))
    assert all(request.drafted and not request.drafter_failed for request in requests)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_check_passes_on_the_gpu():
    printed = subprocess.check_output([sys.executable, "-m", "draftloop.check"], env=COMPILING)
    assert b"skipped" not in printed
