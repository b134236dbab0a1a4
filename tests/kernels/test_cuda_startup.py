"""Checking and tuning the CUDA kernels at start-up, with the interpreter in place of a GPU."""

import sys
from contextlib import suppress

import pytest
import torch

from draftloop.kernels.choose import choose_kernels, compare
from draftloop.kernels.reference import Kernels, PlainMatrix, Sizes

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels import cuda
from draftloop.kernels.cuda import Part, attention, checks, startup, timing, tuning
from draftloop.kernels.cuda.interpreter import interpreted_kernels
from draftloop.kernels.cuda.plan import AttentionTile, Plan, ProductTile
from draftloop.kernels.cuda.product import ExactMatrix

SIZES = Sizes(32, 40, 2, 1, 16)
WIDE = ProductTile(32, 128, 32, 4, 3)
TUNED = Plan((((64, 32), (WIDE, WIDE)),), (AttentionTile(16, 4, 3),), (2, 1, 16))


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Chooses kernels for a CUDA device, with the checks of the given parts."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "CudaKernels", lambda _, *others: interpreted_kernels(*others))
    monkeypatch.setattr(tuning, "tune", lambda *_: TUNED)

    def start(*parts, exact=True, sizes=SIZES):
        monkeypatch.setattr(startup, "CHECKS", {part: checks.CHECKS[part] for part in parts})
        return choose_kernels(torch.device("cuda"), torch.bfloat16, sizes, exact=exact)

    return start


@pytest.fixture
def short_probes(monkeypatch):
    for name, value in {"NEAR": 16, "SPLITS": 1, "RUN": 1}.items():
        monkeypatch.setattr(attention, name, value)


def spoil(monkeypatch, owner, name, change):
    """Pass a function's results through `change`, which also gets its arguments."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: change(function(*a, **k), *a))


def next_up(x):
    return x.nextafter(torch.full_like(x, torch.inf))


def test_sound_kernels_pass_every_check(start, caplog):
    kernels = start(*Part)
    assert (kernels.name, kernels.plan, kernels.parts) == ("cuda", TUNED, set(Part))
    assert kernels.exact and kernels.graphable and kernels.stack
    assert not (kernels.inexact_because or kernels.fallback or caplog.text)


def test_bfloat16_rounding_alone_does_not_fail_the_comparison_with_the_reference():
    compare(Kernels(torch.device("cpu"), torch.bfloat16), Sizes(4096, 14336, 32, 8, 128))


@pytest.mark.parametrize(
    ("part", "owner", "name", "change", "exact", "graphable"),
    [
        (Part.NORM, cuda.pointwise, "rms_norm", lambda y, *_: y * 1.1, False, True),
        (Part.ACTIVATION, cuda.pointwise, "swiglu", lambda y, *_: y * torch.nan, True, True),
        (Part.PRODUCT, ExactMatrix, "__call__", lambda y, *_: y.flip(1), False, True),
        (Part.ATTENTION, attention, "attend", lambda *_: 1 / 0, False, False),
        (Part.STACK, attention, "attend", lambda y, *_: -y, True, True),
        (Part.MOVE, cuda.move, "move", lambda _, cache, *__: cache.neg_(), True, False),
        (Part.SAMPLE, cuda.sampler, "_noise", lambda noise, *_: noise * 0.5, False, False),
        (Part.SCORE, cuda.scores, "score", lambda y, *_: y._replace(own=y.own + 1), False, False),
    ],
)
def test_a_wrong_kernel_gives_way_to_the_reference_and_says_what_is_lost(
    part, owner, name, change, exact, graphable, start, short_probes, monkeypatch, caplog
):
    spoil(monkeypatch, owner, name, change)
    kernels = start(part)
    assert kernels.parts == set(Part) - {part}
    assert (kernels.exact, kernels.graphable) == (exact, graphable)
    assert kernels.inexact_because is None if exact else part in kernels.inexact_because
    assert f"The CUDA {part} kernel is off" in caplog.text
    assert (kernels.stack is None) == (part in cuda.FUSED)
    if part != Part.STACK:
        monkeypatch.delattr(owner, name)
        with suppress(ValueError):  # the reference runs, though its bits may depend on the batch
            checks.CHECKS[part](kernels, SIZES)


def test_attention_that_is_one_bit_off_in_a_tree_loses_exactness(start, short_probes, monkeypatch):
    def change(y, qkv, rotations, cache, rows, *_):
        return next_up(y) if rows.branch.max() >= 0 else y

    spoil(monkeypatch, attention, "attend", change)
    assert "other bits in a tree" in start(Part.ATTENTION).inexact_because


def test_a_product_that_depends_on_its_batch_loses_exactness(start, monkeypatch):
    spoil(monkeypatch, ExactMatrix, "__call__", lambda y, *_: next_up(y) if len(y) == 1 else y)
    kernels = start(Part.PRODUCT)
    assert "other bits for 1 rows" in kernels.inexact_because
    assert type(kernels.pack(torch.ones(2, 2))) is PlainMatrix


def test_exactness_that_was_not_wanted_is_not_reported_lost(start, monkeypatch):
    spoil(monkeypatch, cuda.pointwise, "rms_norm", lambda y, *_: -y)
    kernels = start(Part.NORM, exact=False)
    assert kernels.fallback and not kernels.exact and kernels.inexact_because is None


def test_with_no_triton_the_reference_serves_and_says_why(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "draftloop.kernels.cuda", None)
    kernels = start()
    assert (kernels.name, kernels.exact, kernels.graphable) == ("reference", False, False)
    assert "draftloop.kernels.cuda" in kernels.inexact_because


def test_a_tuned_tile_with_other_bits_costs_the_tuning_and_not_exactness(
    start, monkeypatch, caplog, tmp_path
):
    spoil(
        monkeypatch, ExactMatrix, "__call__", lambda y, m, *_: next_up(y) if m.plan.products else y
    )
    kernels = start(Part.PRODUCT)
    assert kernels.exact and kernels.plan == Plan() and "Tuned CUDA tiles are off" in caplog.text
    assert not list(tmp_path.rglob("*.json"))


def test_a_plan_is_reused_unless_the_model_differs_or_the_file_is_damaged(
    start, monkeypatch, tmp_path
):
    start()
    [path] = tmp_path.rglob("*.json")
    later = TUNED._replace(attention=(AttentionTile(64, 4, 3),))
    monkeypatch.setattr(tuning, "tune", lambda *_: later)
    assert start().plan == TUNED
    assert start(sizes=SIZES._replace(hidden=64)).plan == later
    for damaged in path.read_text().replace("128", "129", 1), "[]", "{":
        path.write_text(damaged)
        assert start().plan == later


def test_a_failed_tuning_or_an_unwritable_cache_only_warns(start, monkeypatch, caplog, tmp_path):
    (tmp_path / "draftloop").touch()
    assert start().plan == TUNED and "set TRITON_CACHE_DIR" in caplog.text
    monkeypatch.setattr(tuning, "tune", lambda *_: 1 / 0)
    kernels = start()
    assert kernels.exact and kernels.plan == Plan() and "could not be tuned" in caplog.text


def test_tuning_takes_the_fastest_tile_that_runs_and_keeps_the_bits(short_probes, monkeypatch):
    other_bits, too_large = WIDE._replace(stages=2), WIDE._replace(stages=1)
    stages = []

    def launched(y, matrix, *_):
        [(_, [tile])] = matrix.plan.products
        stages.append(tile.stages)
        if tile == too_large:
            raise RuntimeError("out of shared memory")
        return next_up(y) if tile == other_bits else y

    def seconds(work, device):
        """The fewer its stages, the faster a tile is."""
        work()
        return stages[-1]

    spoil(monkeypatch, ExactMatrix, "__call__", launched)
    monkeypatch.setattr(timing, "seconds", seconds)
    small = {"PRODUCT_ROWS": (16, 256), "ATTENTION_ROWS": (8,), "_MOST_COPIES": 1, "_STREAMS": 1}
    tiles = {"PRODUCT_TILES": (other_bits, too_large, WIDE), "ATTENTION_TILES": TUNED.attention}
    for name, value in (small | tiles).items():
        monkeypatch.setattr(tuning, name, value)
    plan = tuning.tune(interpreted_kernels(torch.float16), SIZES)
    assert plan.product_tile(1, 64, 32) == WIDE
    assert plan.product_tile(999, 64, 32) == ProductTile(64, 64, 64, 4, 4)  # WIDE is too low
    assert plan.attention_tile(1, 2, 1, 16) and not plan.attention_tile(1, 4, 1, 16)
