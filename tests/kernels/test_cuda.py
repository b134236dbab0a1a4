"""The CUDA kernels' values and bits, in Triton's interpreter."""

import copy
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from draftloop.kernels.choose import probe_rows, relative_error, rounding
from draftloop.kernels.reference import Kernels, PlainMatrix
from draftloop.kernels.rows import PAGE_SIZE, Rows, Segment
from draftloop.models.layers.decoder_layer import DecoderLayer
from draftloop.models.layers.shape import Shape

pytest.importorskip("triton", reason="Triton is in the `triton` extra, on Linux")
from draftloop.kernels.cuda import attention, tuning
from draftloop.kernels.cuda.interpreter import interpreted_kernels
from draftloop.kernels.cuda.plan import AttentionTile, Plan

CPU = torch.device("cpu")
REFERENCE = Kernels(CPU, torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def short_blocks(monkeypatch):
    """So that a text of 100 tokens has several runs in each split, and tiles queue for programs."""
    for name, value in {"NEAR": 16, "SPLITS": 2, "RUN": 2, "_SPARE_PROGRAMS": 1}.items():
        monkeypatch.setattr(attention, name, value)
    monkeypatch.setattr(attention, "block_keys", lambda *_: 16)


def assert_close(found, expected):
    assert relative_error(found, expected) <= rounding(found.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 7), (3, 259, 40), (530, 70, 16)])
def test_a_product_of_any_shape_matches_the_reference(rows, outputs, inputs, dtype):
    sizes = (outputs, inputs), (rows, 2 * inputs), (rows, 2 * outputs)
    weight, x, add = (torch.randn(size).to(dtype) for size in sizes)
    x, add, matrix = x[:, inputs:], add[:, outputs:], interpreted_kernels(dtype).pack(weight)
    expected = x.float() @ weight.float().T
    assert_close(matrix(x, add), expected + add)
    assert_close(matrix(x[None]), expected[None])


def test_a_row_of_a_product_has_the_same_bits_in_any_batch_and_tile():
    kernels, weight, x = interpreted_kernels(), torch.randn(70, 300), torch.randn(150, 300)
    expected = kernels.pack(weight)(x)
    for number, tile in enumerate(tuning.PRODUCT_TILES):
        kernels.plan = Plan((((70, 300), (tile,)),))
        part = slice(number, 1 + 12 * number)
        assert torch.equal(kernels.pack(weight)(x[part]), expected[part])


def test_a_copy_of_a_matrix_follows_its_own_weight_when_that_is_overwritten():
    (first, second), x = torch.randn(2, 5, 16), torch.randn(2, 16)
    matrix = interpreted_kernels().pack(first)
    slot = copy.deepcopy(matrix)
    slot.weight.copy_(second)
    assert isinstance(slot, PlainMatrix) and type(slot) is not PlainMatrix
    assert_close(slot(x), x @ second.T)
    assert_close(matrix(x), x @ first.T)
    with pytest.raises(ValueError, match="rows of 8 do not fit a weight of 5 x 16"):
        matrix(x[:, :8])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "dtype"),
    [
        (4, 2, 16, 0, torch.float32),
        (7, 1, 24, 0, torch.float32),
        (1, 1, 128, 3, torch.bfloat16),
        (20, 1, 8, 70, torch.float16),
    ],
)
def test_attention_over_a_cache_trees_and_scattered_pages_matches_the_reference(
    heads, kv_heads, dim, window, dtype, short_blocks
):
    tree = [[126], [127], [126, 128], [127, 129], [126, 128, 130], [126, 128, 130, 131]]
    segments = [
        Segment([5, 1, 9, 12, 3, 14, 8, 10, 2], range(125, 126), tree),
        Segment([7, 0], range(12, 23)),
        Segment([4], range(3, 3), [[3], [3, 5], [4]]),  # as a drafter grows its tree
    ]
    rows = Rows.of(segments, CPU)
    qkv = torch.randn(len(rows.slots), (heads + 2 * kv_heads) * dim).to(dtype)
    cache = torch.randn(2, kv_heads, 15 * PAGE_SIZE, dim).to(dtype)
    rotations, exact = torch.randn(140, dim) / 2, cache.float().clone()
    expected = REFERENCE.attend(qkv.float(), rotations, exact, rows, window)
    assert_close(interpreted_kernels(dtype).attend(qkv, rotations, cache, rows, window), expected)
    assert_close(cache, exact)


@pytest.mark.parametrize("window", [0, 6])
def test_the_rows_of_an_image_attend_to_later_ones_as_in_the_reference(window, short_blocks):
    rows = Rows.of([Segment([2, 0, 1], range(4, 44))], CPU)
    rows.prefix[2:38] = 42
    qkv, cache, rotations = torch.randn(40, 4 * 16), torch.randn(2, 1, 48, 16), torch.randn(44, 16)
    expected = REFERENCE.attend(qkv, rotations, cache.clone(), rows, window)
    found = interpreted_kernels(torch.float32).attend(qkv, rotations, cache, rows, window)
    assert_close(found, expected)


def as_in_a_graph(rows, spare_page, padding):
    """The same rows in a wide page table, with wide branches, and padding rows after them."""
    table, owners = torch.full((7, 40), spare_page), torch.tensor([4, 1])
    table[owners, : rows.pages.shape[1]] = rows.pages.where(rows.pages >= 0, spare_page)
    return replace(
        rows,
        positions=F.pad(rows.positions, (0, padding)),
        slots=F.pad(rows.slots, (0, padding), value=spare_page * PAGE_SIZE),
        prefix=F.pad(rows.prefix, (0, padding), value=1),
        branch=F.pad(rows.branch, (0, 16, 0, padding), value=-1),
        owner=F.pad(owners[rows.owner], (0, padding), value=6),
        rank=torch.cat([rows.rank, torch.arange(padding)]),
        pages=table,
    )


@pytest.mark.parametrize(
    ("start", "depth", "window"), [(0, 19, 0), (14, 5, 0), (77, 6, 0), (94, 20, 0), (110, 18, 50)]
)
def test_a_node_in_a_padded_batch_has_the_bits_of_plain_decoding(
    start, depth, window, short_blocks
):
    kernels, chooser = interpreted_kernels(), random.Random(start)
    pages, spare = chooser.sample(range(12), 12), 12
    cache, rotations = torch.randn(2, 1, 13 * PAGE_SIZE, 16), torch.randn(160, 16) / 2
    qkv, decoded = torch.randn(depth, 5 * 16), cache.clone()
    plain = []
    for level, at in enumerate(range(start, start + depth)):
        rows = Rows.of([Segment(pages[:10], range(at, at + 1))], CPU)
        plain.append(kernels.attend(qkv[level, None], rotations, decoded, rows, window)[0])

    # The right nodes are scattered among wrong ones, which branch off anywhere.
    right, branches, path = sorted(chooser.sample(range(depth + 5), depth)), [], []
    for node in range(depth + 5):
        branches.append(
            [*(path if node in right else chooser.choice([[], *branches])), start + node]
        )
        path = branches[-1] if node in right else path
    segments = [
        Segment(pages[10:], range(20, 22)),
        Segment(pages[:10], range(start, start), branches),
    ]
    rows = as_in_a_graph(Rows.of(segments, CPU), spare, padding=3)
    batch, right = torch.randn(len(rows.slots), 5 * 16), [2 + node for node in right]
    batch[right] = qkv
    kernels.plan = Plan((), (AttentionTile(chooser.choice([16, 64]), 4, 3),), (3, 1, 16))
    found = kernels.attend(batch, rotations, cache, rows, window)
    assert torch.equal(found[right], torch.stack(plain))
    assert found.isfinite().all()


def test_offsets_in_a_cache_of_more_than_2_to_the_31_numbers_do_not_overflow(short_blocks):
    """The cache is address space, of which a few pages are ever touched."""
    kernels, last = interpreted_kernels(torch.float16), 2**23 + 1
    qkv, rotations = torch.randn(20, 48).half(), torch.randn(20, 16) / 2
    found = []
    for pages in [last, last - 1], [1, 0]:
        cache = kernels.zeros(2, 1, (pages[0] + 1) * PAGE_SIZE, 16)
        rows = Rows.of([Segment(pages, range(20))], CPU)
        attended = kernels.attend(qkv, rotations, cache, rows)
        kernels.move(cache, rows.slots[None, 17:], rows.slots[None, :3])
        found.append((attended, cache[:, :, rows.slots]))
    assert all(map(torch.equal, *found))


def test_moves_in_order_give_what_the_reference_gives():
    sources = torch.tensor([[2, 3, 7, 0], [0, 0, 0, 0], [9, 12, 0, 0]])
    destinations = torch.tensor([[1, 2, 3, 0], [0, 0, 0, 0], [9, 10, 0, 0]])
    for cache in torch.randn(35, 2, 2, 16, 40), torch.randn(16, 4100):
        expected = cache.clone()
        REFERENCE.move(expected, sources, destinations)
        interpreted_kernels().move(cache, sources, destinations)
        assert torch.equal(cache, expected)
    with pytest.raises(ValueError, match="must be contiguous"):
        interpreted_kernels().move(cache[:, :8], sources, destinations)


@pytest.mark.parametrize("exact", [True, False])
def test_a_fused_layer_with_biases_and_head_norms_matches_the_reference(exact, short_blocks):
    extras = dict.fromkeys(["qkv_bias", "out_bias", "mlp_bias", "head_norms"], True)
    sizes = {"hidden": 24, "intermediate": 50, "heads": 2, "kv_heads": 1, "head_dim": 16}
    shape = Shape(vocab=8, layers=1, context=32, windows=(0,), rope_theta=1e4, **sizes, **extras)
    fused, kernels = DecoderLayer(shape), interpreted_kernels(torch.bfloat16, exact)
    for weight in fused.parameters():
        weight.data = (weight.data + torch.randn_like(weight) / 4).bfloat16().float()
    plain, x = copy.deepcopy(fused), torch.randn(23, 24).bfloat16()
    fused.pack(kernels)
    plain.pack(REFERENCE)
    assert fused.stack and not kernels.fallback
    assert (type(fused.weights().qkv) is not PlainMatrix) == exact == kernels.exact
    rotations, cache, rows = fused.rotary.table(32), torch.zeros(2, 1, 64, 16), probe_rows(CPU)
    expected = plain(x.float(), rotations, cache.clone(), rows)
    assert_close(copy.deepcopy(fused)(x, rotations, cache.bfloat16(), rows), expected)
