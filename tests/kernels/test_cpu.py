import logging
import os
import subprocess
import sys
from itertools import count, pairwise

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llvmlite import binding

from draftloop.drafters.trained.eagle3 import FirstLayer
from draftloop.kernels.choose import choose_kernels
from draftloop.kernels.cpu import CpuKernels, attention, huge_pages, linear, simd
from draftloop.kernels.cpu.experts import PackedExperts
from draftloop.kernels.cpu.linear import PackedMatrix
from draftloop.kernels.cpu.stack import FusedStack
from draftloop.kernels.experts import ExpertWeights
from draftloop.kernels.quantized import Quantized, quantize
from draftloop.kernels.reference import Kernels, Sizes
from draftloop.kernels.rows import Rows, Segment
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape
from tests import tiny

CPU, SIZES = torch.device("cpu"), Sizes(32, 64, 4, 2, 16)
TUNED, REFERENCE = CpuKernels(), Kernels(CPU, torch.float32)
START = """
import torch
from draftloop.kernels.choose import choose_kernels
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape

def start(hidden, intermediate, heads, head_dim):
    shape = Shape(8, hidden, intermediate, 1, heads, 2, head_dim, 32, (0,))
    kernels = choose_kernels(torch.device("cpu"), torch.bfloat16, shape.sizes)
    (layer := DecoderLayer(shape)).pack(kernels)
    return kernels.name if layer.stack else "unfused"
"""


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(rows=st.integers(1, 30), outputs=st.integers(1, 70), inputs=st.integers(1, 24))
def test_a_product_is_right_and_each_row_is_as_if_alone(rows, outputs, inputs):
    weight, x = noise(outputs, 4 * inputs).bfloat16(), noise(rows, 4 * inputs, seed=1)
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)  # the suite itself runs on one
    add, matrix = noise(rows, outputs, seed=2), PackedMatrix(weight, threads=2)
    together = matrix(x, add)
    torch.testing.assert_close(together, REFERENCE.pack(weight)(x, add), atol=1e-4, rtol=1e-4)
    alone = [matrix(x[row : row + 1], add[row : row + 1]) for row in range(rows)]
    assert torch.equal(together, torch.cat(alone))


@given(
    dtype=st.sampled_from([torch.int8, torch.float8_e4m3fn]),
    rows=st.integers(1, 30),
    outputs=st.integers(1, 70),
    inputs=st.integers(1, 40).map(lambda x: 4 * x),
    group=st.sampled_from([16, 64, None]),
)
def test_an_eight_bit_product_is_right_and_each_row_is_as_if_alone(
    dtype, rows, outputs, inputs, group
):
    group, x = group or inputs, noise(rows, inputs, seed=1)
    values = (noise(outputs, inputs) * 25).to(dtype)
    weight = Quantized(values, noise(outputs, -(-inputs // group), seed=2) / 25, group)
    together = (matrix := PackedMatrix(weight, threads=1))(x)
    rounded = x.abs().amax(1, keepdim=True) / 2**16 * weight.widened().abs().sum(1)  # to int16
    most = 1e-4 + rounded * (dtype == torch.int8)
    assert ((together - REFERENCE.pack_any(weight)(x)).abs() <= most).all()
    assert torch.equal(together, torch.cat([matrix(row[None]) for row in x]))


def test_an_int8_product_takes_inputs_of_any_size_and_hides_none_that_is_not_finite():
    weight, x = quantize(noise(40, 200)), noise(7, 200, seed=1)
    x *= torch.tensor([1e-25, 1e25, 1, 1, 0, 1, 1], dtype=torch.float32)[:, None]
    x[2, :64] *= 1e4
    x[3], x[5, 70], x[6, 199] = weight.values[0].sign(), torch.nan, torch.inf
    found, expected = (kernels.pack_any(weight)(x).double() for kernels in (TUNED, REFERENCE))
    assert ((found - expected).norm(dim=1) <= 5e-5 * expected.norm(dim=1))[:5].all()
    assert not found[5:].isfinite().any()


@pytest.mark.parametrize("inputs", [4, 200, 2560])
def test_a_bfloat16_product_keeps_float32s_accuracy_whatever_the_sizes_of_rows_and_outputs(inputs):
    weight, x = noise(40, inputs), noise(8, inputs, seed=1)
    weight = (weight * torch.logspace(-8, 8, 40)[:, None]).bfloat16()
    x *= torch.tensor([1e-12, 1e12, 1, 1, 1, 0, 1, 1], dtype=torch.float32)[:, None]
    x[2, 1], x[3], x[6, 0], x[7, -1], weight[5] = 1e4, x[3].abs(), torch.nan, torch.inf, 0
    found, x, weight = TUNED.pack(weight)(x), x.double(), weight.double()
    sizes = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((found - x @ weight.T).abs() <= 1e-6 * sizes)[:6].all()
    assert not found[6:].isfinite().any()


def test_only_a_drafters_large_matrices_become_int8():
    large, small, x = noise(512, 512).bfloat16(), noise(64, 512).bfloat16(), noise(3, 512, seed=1)
    drafters = TUNED.for_drafter()
    assert torch.equal(drafters.pack(large)(x), TUNED.pack_any(quantize(large))(x))
    assert torch.equal(drafters.pack(small)(x), TUNED.pack(small)(x))
    torch.testing.assert_close(TUNED.pack(large)(x), x @ large.float().T, atol=1e-3, rtol=0)


def test_matrices_that_share_huge_pages_never_overlap():
    sizes = [1, 100, 15 << 20, 64, 15 << 20, 15 << 20, 17 << 20, 5]
    parts = [huge_pages.allocate(size) for size in sizes]
    assert [(len(x), x.data_ptr() % 64) for x in parts] == [(size, 0) for size in sizes]
    for before, after in pairwise(sorted(parts, key=torch.Tensor.data_ptr)):
        assert before.data_ptr() + len(before) <= after.data_ptr()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float16])
def test_every_finite_weight_is_widened_exactly(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.int8 if dtype.itemsize == 1 else torch.int16)
    values = (bits * bits.view(dtype).float().isfinite()).view(dtype).view(-1, 4)
    weight = Quantized(values, torch.ones(len(values), 1), 4) if dtype.itemsize == 1 else values
    assert torch.equal(PackedMatrix(weight, threads=1)(torch.eye(4)), values.float().T)


def test_a_wrong_product_for_one_type_is_switched_off_with_one_warning(
    target_folder, monkeypatch, caplog
):
    right, wrong = (tiny.load(target_folder, quantization="int8") for _ in range(2))
    right.load()
    other = {torch.int8: torch.float8_e4m3fn}
    monkeypatch.setattr(linear, "_routines", lambda x, own=linear._routines: own(other.get(x, x)))
    with caplog.at_level(logging.WARNING):
        texts = [tiny.run(x, [[1, 2, 3]], tiny.greedy(8))[0].text for x in (right, wrong)]
    assert caplog.text.count("product with torch.int8 weights differs") == 1
    assert (right.decoder.exact, wrong.decoder.exact) == (True, False)
    assert texts[0] == texts[1]


def mixture(count, chosen, hidden, intermediate, renormalise=True):
    sizes = (count, hidden), (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    weights = ((noise(*size, seed=at) / 4).bfloat16() for at, size in enumerate(sizes))
    return ExpertWeights(*weights, chosen, renormalise)


@given(
    rows=st.integers(1, 70),
    experts=st.sampled_from([(1, 1), (3, 3), (8, 2), (40, 5)]),
    sizes=st.sampled_from([(20, 12), (64, 40)]),
    renormalise=st.booleans(),
    threads=st.integers(1, 3),
)
def test_experts_are_right_and_each_row_is_as_if_alone(rows, experts, sizes, renormalise, threads):
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    weights, x = mixture(*experts, *sizes, renormalise), noise(rows, sizes[0], seed=7)
    together, alone = PackedExperts(weights, threads)(x), PackedExperts(weights, 1)
    torch.testing.assert_close(together, REFERENCE.pack_experts(weights)(x), atol=1e-3, rtol=1e-4)
    assert torch.equal(together, torch.cat([alone(row[None]) for row in x]))


def test_a_row_that_is_not_finite_spoils_no_other_rows_experts():
    experts, x = TUNED.pack_experts(mixture(8, 3, 20, 12)), noise(30, 20, seed=7)
    expected = experts(x)
    x[:20], x[20] = torch.nan, torch.inf
    assert torch.equal(experts(x)[21:], expected[21:])


def test_a_product_refuses_shapes_that_would_read_out_of_bounds():
    with pytest.raises(ValueError, match="8 inputs"):
        TUNED.pack(noise(4, 8))(noise(1, 4))
    with pytest.raises(ValueError, match="multiple"):
        TUNED.pack(noise(4, 7))


@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_norm_and_activation_match_the_reference(scale):
    x, gain = noise(5, 96) * scale, noise(96, seed=1)
    torch.testing.assert_close(TUNED.rms_norm(x, gain, 1e-5), REFERENCE.rms_norm(x, gain, 1e-5))
    torch.testing.assert_close(TUNED.swiglu(x), REFERENCE.swiglu(x))
    torch.testing.assert_close(TUNED.geglu(x), REFERENCE.geglu(x), atol=1e-4, rtol=1e-5)


def attend(kernels, qkv, segments):
    cache, rotations = kernels.zeros(2, 2, 128, 16), noise(64, 16, seed=9)
    return kernels.attend(qkv, rotations, cache, Rows.of(segments, CPU))


def test_attention_over_trees_and_scattered_pages_matches_the_reference():
    tree = [[15], [16], [15, 17], [16, 18], [15, 17, 19]]
    segments = [Segment([5, 1], range(15), tree), Segment([7, 0, 3], range(35))]
    qkv = noise(55, 10 * 16)
    expected = attend(REFERENCE, qkv, segments)
    torch.testing.assert_close(attend(TUNED, qkv, segments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("group", [1, 2, 3, 4, 7])
def test_attention_matches_the_reference_for_any_number_of_heads_to_a_kv_head(group):
    qkv, segments = noise(40, (2 * group + 4) * 16), [Segment([7, 0, 3], range(40))]
    expected = attend(REFERENCE, qkv, segments)
    torch.testing.assert_close(attend(TUNED, qkv, segments), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 200])
def test_attention_with_sinks_matches_the_reference_however_large_they_are(size):
    rows = Rows.of([Segment([7, 0, 3], range(40))], CPU)
    inputs = noise(40, 10 * 16), noise(64, 16, seed=9), TUNED.zeros(2, 2, 128, 16), rows, 9
    found, expected = (x.attend_with_sinks(*inputs, noise(6) * size) for x in (TUNED, REFERENCE))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert TUNED.exact


def test_a_tree_node_gets_the_bits_that_plain_text_would():
    qkv = noise(19, 10 * 16)
    tree = attend(TUNED, qkv, [Segment([2, 6], range(15), [[15], [16], [15, 17], [16, 18]])])
    path = [*range(15), 16, 18]
    assert torch.equal(tree[path], attend(TUNED, qkv[path], [Segment([0, 1], range(17))]))


def sharing_requests():
    """Two system prompts, taking turns, a request with neither, a tree and a prefill."""
    first, second = list(range(20, 0, -1)), list(range(21, 33))
    tree = [[331], [332], [331, 333]]
    return [
        Segment([*first, 40], range(325, 326)),
        Segment([*second, 41], range(200, 201)),
        Segment([42, 43], range(20, 21)),
        Segment([*first[:17], 44, 45], range(280, 300)),
        Segment([*second, 46], range(192, 193)),
        Segment([*first, 47], range(330, 331), tree),
    ]


def test_requests_with_the_same_first_pages_read_them_in_one_tile():
    rows = Rows.of(sharing_requests(), CPU).arrays
    scratch = numba.njit(lambda rows: attention.new_scratch(rows, 1, 16, 48))(rows)
    tiles = [(set(rows.owner[scratch.order[a:b]]), shared) for a, b, shared in scratch.tiles]
    assert tiles == [({0, 3, 5}, 272), ({1, 4}, 192), ({2}, 0)]


@pytest.mark.parametrize("window", [0, 100, 310])
@pytest.mark.parametrize(("group", "dim"), [(1, 64), (3, 16), (4, 20)])
def test_sharing_a_prefix_changes_no_bit(group, dim, window, monkeypatch):
    rows, cache = Rows.of(sharing_requests(), CPU), noise(2, 2, 48 * 16, dim, seed=1)
    inputs = noise(len(rows.slots), (2 * group + 4) * dim), noise(400, dim, seed=9) / 2, cache, rows
    shared = TUNED.attend_with_sinks(*inputs, window, sinks := noise(2 * group))
    expected = REFERENCE.attend_with_sinks(*inputs, window, sinks)
    torch.testing.assert_close(shared, expected, atol=1e-4, rtol=1e-4)
    monkeypatch.setattr(attention, "TILE_QUERIES", 1)
    assert torch.equal(shared, TUNED.attend_with_sinks(*inputs, window, sinks))


def test_a_batch_with_one_system_prompt_gets_the_logprobs_of_each_request_alone(target):
    system = tiny.encode(target, " ".join(tiny.sentences(20)))[:170]
    prompts = [system + tiny.encode(target, text) for text in tiny.sentences(4, seed=1)]
    together = tiny.run(target, prompts, sampling := tiny.greedy(6, logprobs=2))
    alone = tiny.run(target, prompts, sampling, max_requests=1, prefill_rows=1, prefix_gib=0)
    assert [x.logprobs for x in together] == [x.logprobs for x in alone]
    assert [x.reused for x in together] == [0, 160, 160, 160]


def test_a_wrong_kernel_is_switched_off_with_a_warning(monkeypatch, caplog):
    assert choose_kernels(CPU, torch.bfloat16, SIZES).name == "cpu"
    monkeypatch.setattr(CpuKernels, "swiglu", lambda self, x: REFERENCE.swiglu(x) * 1.1)
    with caplog.at_level(logging.WARNING):
        assert choose_kernels(CPU, torch.bfloat16, SIZES).name == "reference"
    assert "tuned CPU path is off" in caplog.text


def test_a_wrong_fused_stack_is_switched_off_with_one_warning(target_folder, caplog):
    right, wrong = tiny.load(target_folder), tiny.load(target_folder)
    wrong.kernels.stack = lambda layers, eps: FusedStack(layers, 0.1, threads=1)
    with caplog.at_level(logging.WARNING):
        texts = [tiny.run(x, [[1, 2, 3]], tiny.greedy(8))[0].text for x in (right, wrong)]
    assert right.decoder.stack
    assert not any(part.stack for part in (wrong.decoder, *wrong.decoder.layers))
    assert caplog.text.count("Fused layers are off") == 1
    assert texts[0] == texts[1]


def test_a_layer_with_broken_weights_leaves_fusing_on():
    kernels, layer = CpuKernels(), DecoderLayer(Shape(8, 32, 64, 1, 4, 2, 16, 32, (0,)))
    layer.input_layernorm.weight.data.fill_(torch.nan)
    layer.pack(kernels)
    assert kernels.stack


@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float32, 16), (torch.bfloat16, 18)])
def test_weights_that_the_kernels_would_round_or_misread_get_the_reference(dtype, head_dim):
    assert choose_kernels(CPU, dtype, SIZES._replace(head_dim=head_dim)).name == "reference"


@pytest.mark.parametrize(
    ("processor", "features", "lanes"), [("generic", "", "4"), ("haswell", "+avx2,+fma,+f16c", "8")]
)
def test_the_kernels_are_right_with_narrower_vectors(tmp_path, processor, features, lanes):
    if features and "+avx2" not in binding.get_host_cpu_features().flatten():
        pytest.skip("this processor has no AVX2")
    program = START + (
        "from draftloop.kernels.cpu import checks, simd\n"
        "print(simd.LANES, start(32, 64, 4, 16))\n"
        "for dtype in torch.int8, torch.float8_e4m3fn, torch.float16:\n"
        "    checks.check_product(dtype, 1)"
    )
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    variables = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.split() == [lanes, "cpu"]


def test_the_product_for_the_other_makers_avx512_is_right(tmp_path):
    if "+avx512bw" not in binding.get_host_cpu_features().flatten():
        pytest.skip("this processor has no AVX-512")
    program = (
        "import torch; from draftloop.kernels.cpu import checks, simd\n"
        "checks.check_product(torch.bfloat16, 1); print(simd.LANES, simd.SPARE_ADDERS)"
    )
    other = {"NUMBA_CPU_NAME": "x86-64-v4" if simd.ZEN else "znver1"}
    variables = os.environ | other | {"NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.split() == ["16", str(not simd.ZEN)]


def test_a_second_start_compiles_nothing(target_folder):
    tiny.load(target_folder).load()
    program = START + (
        "from numba.core import event\n"
        "with event.install_recorder('numba:compile') as seen: found = start(64, 96, 6, 64)\n"
        "print(found, len(seen.buffer))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cpu 0\n"


def test_a_start_goes_on_from_a_compilation_that_was_cut_short(tmp_path):
    program = (
        "import numba; from draftloop.kernels.cpu import team\n"
        "@numba.njit\n"
        "def never_stored():\n"
        "    return [task for task in team.tasks(team.join(team.new_board(1, 1), 0), 3)]\n"
        "print(never_stored())"
    )
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for _ in range(2):
        printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
        assert printed == "[0, 1, 2]\n"


def layers(kernels, parts, hidden, intermediate, dim, extras):
    """Two packed layers, with 6 heads on 2 KV heads. With two `parts`, the first is EAGLE's."""
    options = dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias", "head_norms"], extras)
    shape, seeds = Shape(8, hidden, intermediate, 2, 6, 2, dim, 128, (0, 0), **options), count()
    first = FirstLayer(shape, norm_before_residual=False) if parts == 2 else DecoderLayer(shape)
    both = [first, DecoderLayer(shape, window=7 if extras else 0)]
    for layer in both:
        for weight in layer.parameters():
            values = noise(*weight.shape, seed=next(seeds))
            if weight.dim() == 2:
                values = (values / weight.shape[1] ** 0.5).bfloat16().float()
            weight.data = values
        layer.pack(kernels)
    return both


@given(
    parts=st.integers(1, 2),
    hidden=st.sampled_from([20, 64, 532]),
    intermediate=st.sampled_from([12, 520]),
    dim=st.sampled_from([4, 24, 16, 80, 64, 128]),
    extras=st.booleans(),
    rows=st.sampled_from([2, 14, 15, 100]),
    threads=st.integers(1, 5),
)
def test_fused_layers_match_the_reference_and_no_chunking_or_thread_changes_a_bit(
    parts, hidden, intermediate, dim, extras, rows, threads
):
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)  # which may be fewer than `threads`
    x, sizes = noise(rows, parts * hidden), (parts, hidden, intermediate, dim, extras)
    rotations = noise(rows, dim, seed=9) / 2

    def run(stack, *ends):
        cache, pages = TUNED.zeros(2, 2, 2, 128, dim), [3, 0, 7, 2, 5, 1, 6]
        spans = (range(*pair) for pair in pairwise([0, *ends]))
        chunks = [stack(x[s], rotations, cache, Rows.of([Segment(pages, s)], CPU)) for s in spans]
        return torch.cat([torch.stack(list(chunk)) for chunk in chunks], 1)

    def reference(x, rotations, cache, rows):
        for layer, kv in zip(layers(REFERENCE, *sizes), cache, strict=True):
            yield (x := layer(x, rotations, kv, rows))

    weights = [layer.weights() for layer in layers(TUNED, *sizes)]
    assert TUNED.stack
    whole = run(FusedStack(weights, 1e-5, threads), rows)
    torch.testing.assert_close(whole, run(reference, rows), atol=2e-3, rtol=1e-3)
    assert torch.equal(whole, run(FusedStack(weights, 1e-5, 1), rows - 1, rows))


def test_a_thread_that_starts_late_changes_nothing_though_layers_wake_different_experts():
    weights = [
        layer.weights()._replace(experts=TUNED.pack_experts(own), gate_up=None, down=None)
        for layer, own in zip(layers(TUNED, 1, 20, 12, 4, False), narrow_and_wide(), strict=True)
    ]
    numba.set_num_threads(1)  # so each member of the team starts when the one before has ended
    inputs = noise(9, 20), noise(9, 4), TUNED.zeros(2, 2, 2, 16, 4)
    rows = Rows.of([Segment([0], range(9))], CPU)
    alone, team = (FusedStack(weights, 1e-5, threads)(*inputs, rows) for threads in (1, 3))
    assert torch.equal(alone, team)


def narrow_and_wide():
    """A mixture that sends every row to the same experts, and one that spreads them."""
    wide = mixture(8, 2, 20, 12)
    return wide._replace(router=torch.zeros_like(wide.router)), wide
