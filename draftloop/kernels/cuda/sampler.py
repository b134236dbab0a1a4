"""Sampling in one launch, with no sort and no host read. `kernels.sampling` is its reference.

One program takes each row, and reads its request's options on the device. A greedy row with nothing
to adjust costs one pass over its logits. Top-k, top-p and min-p each come down to a least logit, so
ties stay together. The draw inverts the cumulative distribution, in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels import sampling
from draftloop.kernels.cuda import scores
from draftloop.kernels.cuda.launch import dense, kernel, strided
from draftloop.kernels.cuda.scores import (
    LARGEST,
    first_best,
    lane_maxima,
    load_logits,
    store_scores,
)
from draftloop.kernels.sampling import Drawn, Option, SampledRows, Samplers

_OPTIONS = tl.constexpr(len(Option))
_TEMPERATURE = tl.constexpr(Option.TEMPERATURE.value)
_TOP_K = tl.constexpr(Option.TOP_K.value)
_TOP_P = tl.constexpr(Option.TOP_P.value)
_MIN_P = tl.constexpr(Option.MIN_P.value)
_ADJUSTED = tl.constexpr(Option.ADJUSTED.value)
_REPETITION = tl.constexpr(Option.REPETITION.value)
_FREQUENCY = tl.constexpr(Option.FREQUENCY.value)
_PRESENCE = tl.constexpr(Option.PRESENCE.value)
_MIN_LENGTH = tl.constexpr(Option.MIN_LENGTH.value)
_LOGPROBS = tl.constexpr(Option.LOGPROBS.value)
_IN_PROMPT, _ENDS = tl.constexpr(sampling.IN_PROMPT), tl.constexpr(sampling.ENDS)


@triton.jit
def _noise(key: tl.tensor, position: tl.tensor) -> tl.tensor:
    """`sampling.noise`, in float64."""
    x = key.to(tl.uint64, bitcast=True) + position.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return ((x ^ (x >> 31)) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _adjust(
    x: tl.tensor,
    token: tl.tensor,
    inside: tl.tensor,
    own: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    marks: tl.tensor,
    path: tl.tensor,
    depth: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    """A block of logits after the bias, the penalties and `min_tokens`."""
    x += tl.load(bias + token, inside, 0.0)
    count, mark = tl.load(counts + token, inside, 0), tl.load(marks + token, inside, 0).to(tl.int32)
    for level in range(depth):
        count += (token == tl.load(path + level).to(tl.int32)).to(tl.int32)
    repetition = tl.load(own + _REPETITION).to(tl.float32)
    repeated = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    x = tl.where(count + (mark & _IN_PROMPT) != 0, repeated, x)
    x -= count.to(tl.float32) * tl.load(own + _FREQUENCY).to(tl.float32)
    x -= tl.where(count > 0, tl.load(own + _PRESENCE).to(tl.float32), 0.0)
    too_soon = position.to(tl.float64) < tl.load(own + _MIN_LENGTH)
    return tl.where(mark >= _ENDS, tl.where(too_soon, float("-inf"), x), x)


@triton.jit
def _block(source: tl.tuple, start: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A block of the logits to draw from. `source` says where they are, as `_sample` shows."""
    row, changed_row, changed = source
    if changed:
        x = load_logits(changed_row, start + tl.arange(0, BLOCK), vocab)
    else:
        x = load_logits(row, start + tl.arange(0, BLOCK), vocab)
    return x


@triton.jit
def _survey(
    source: tl.tuple,
    least: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits from `least` up, the lowest of them, and the highest of the rest.

    With a `scale` of 0 each weighs 1, so they are counted.
    """
    total, above = tl.full([BLOCK], 0.0, tl.float32), tl.full([BLOCK], LARGEST, tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, vocab, BLOCK):
        x = _block(source, start, vocab, BLOCK)
        total += _weights(x, least, highest, scale)
        above = tl.where(x >= least, tl.minimum(above, x), above)
        below = tl.where(x >= least, below, tl.maximum(below, x))
    return tl.sum(total), tl.min(above), tl.max(below)


@triton.jit
def _weights(x: tl.tensor, least: tl.tensor, highest: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(x >= least, tl.exp2(tl.maximum(x - highest, -LARGEST) * scale), 0.0)


@triton.jit
def _cut(
    source: tl.tuple,
    low: tl.tensor,
    wanted: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest logit that has a weight of `wanted` at or above it, or `low` if that is higher.

    It bisects, and moves each bound on to the nearest logit. So it is exact for float32, in about
    as many passes as it takes to tell the answer from its neighbours.
    """
    high = highest
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((middle > low) & (middle < high), middle, high)
        weight, above, below = _survey(source, middle, highest, scale, vocab, BLOCK)
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _draw(
    source: tl.tuple,
    own: tl.tensor,
    noise: tl.tensor,
    highest: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    temperature = tl.minimum(tl.maximum(tl.load(own + _TEMPERATURE), 1e-30), 1e30)
    scale = (1.4426950408889634 / temperature).to(tl.float32)  # for powers of 2
    top_k, top_p, min_p = tl.load(own + _TOP_K), tl.load(own + _TOP_P), tl.load(own + _MIN_P)
    least = tl.full([], -LARGEST, tl.float32)
    if (top_k > 0) & (top_k < vocab):
        least = _cut(source, least, top_k.to(tl.float32), highest, scale * 0, vocab, BLOCK)
    if top_p < 1:
        total, least, _ = _survey(source, least, highest, scale, vocab, BLOCK)
        least = _cut(source, least, top_p.to(tl.float32) * total, highest, scale, vocab, BLOCK)
    if min_p > 0:
        least = tl.maximum(least, highest + tl.minimum(tl.log2(min_p.to(tl.float32)), 0.0) / scale)

    # First the block in which the noise falls, then the token.
    blocks, masses = tl.arange(0, BLOCKS), tl.full([BLOCKS], 0.0, tl.float32)
    for start in range(0, vocab, BLOCK):
        mass = tl.sum(_weights(_block(source, start, vocab, BLOCK), least, highest, scale))
        masses = tl.where(blocks == start // BLOCK, mass, masses)
    level = (1 - noise).to(tl.float32) * tl.sum(masses)
    block = _reaching(masses, level, BLOCKS)
    level -= tl.sum(tl.where(blocks < block, masses, 0.0))
    weights = _weights(_block(source, block * BLOCK, vocab, BLOCK), least, highest, scale)
    return block * BLOCK + _reaching(weights, level, BLOCK)


@triton.jit
def _reaching(weights: tl.tensor, level: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The first weight at which the sum reaches `level`, or the last if rounding falls short."""
    at = tl.arange(0, SIZE)
    reached = tl.min(tl.where((tl.cumsum(weights, 0) >= level) & (weights > 0), at, SIZE))
    return tl.minimum(reached, tl.max(tl.where(weights > 0, at, 0)))


@kernel("settings keys slots positions drafts drafts_stride depth masked")
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,  # `Samplers.options`
    keys: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    marks: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    drafts: tl.tensor,
    drafts_stride: tl.tensor,
    depth: tl.tensor,
    allowed: tl.tensor,
    masked: tl.tensor,
    scratch: tl.tensor,  # [rows, vocab] float32, for the rows whose logits are changed
    tokens: tl.tensor,
    logprobs: tl.tensor,
    top: tl.tensor,
    alternatives: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + at).to(tl.int64), tl.load(positions + at)
    row, changed_row, own = logits + at * vocab, scratch + at * vocab, settings + slot * _OPTIONS
    adjusted = tl.load(own + _ADJUSTED) != 0
    changed = adjusted | (masked != 0)
    if changed:
        for start in range(0, vocab, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x, inside = load_logits(row, ids, vocab), ids < vocab
            if adjusted:
                table, path = slot * vocab, drafts + at * drafts_stride
                biases, seen, marked = bias + table, counts + table, marks + table
                x = _adjust(x, ids, inside, own, biases, seen, marked, path, depth, position)
            if masked != 0:
                x = tl.where(tl.load(allowed + at * vocab + ids, inside, 0) != 0, x, float("-inf"))
            tl.store(changed_row + ids, x, inside)
        tl.debug_barrier()  # a thread may read what another wrote
        best, holder = lane_maxima(changed_row, vocab, BLOCK)
    else:
        best, holder = lane_maxima(row, vocab, BLOCK)

    highest, token = first_best(best, holder, vocab)
    if (tl.load(own + _TEMPERATURE) > 0) & (highest >= -LARGEST):
        noise = _noise(tl.load(keys + slot), position)
        token = _draw((row, changed_row, changed), own, noise, highest, vocab, BLOCK, BLOCKS)
    tl.store(tokens + at, token)

    top, alternatives = top + at * TOP, alternatives + at * TOP
    if tl.load(own + _LOGPROBS) != 0:
        store_scores(row, token, logprobs + at, top, alternatives, vocab, BLOCK, BLOCKS, TOP)
    else:
        place = tl.arange(0, BLOCK)
        tl.store(logprobs + at, 0.0)
        tl.store(top + place, 0.0, place < TOP)
        tl.store(alternatives + place, 0, place < TOP)


def sample(logits: Tensor, samplers: Samplers, rows: SampledRows) -> Drawn:
    """The scores of a row that did not ask for them are zeros."""
    count, vocab = logits.shape
    masked = rows.allowed is not None
    allowed = samplers.marks if rows.allowed is None else dense(rows.allowed).view(torch.uint8)
    if {table.shape[1] for table in (*samplers[2:], allowed)} != {vocab}:
        raise ValueError(f"the sampler's tables and its mask must be {vocab} wide, as logits are")
    tokens, found = logits.new_empty(count, dtype=torch.int64), scores.new_scores(logits)
    _sample[(count,)](
        *(dense(logits), samplers.options.contiguous(), samplers.keys.contiguous()),
        *(dense(samplers.bias), dense(samplers.counts), dense(samplers.marks)),
        *(rows.slots.contiguous(), rows.positions.contiguous()),
        *(*strided(rows.drafts), rows.drafts.shape[1], dense(allowed), int(masked)),
        *(logits.new_empty(count, vocab, dtype=torch.float32), tokens, *found, vocab),
        **scores.constants(vocab),
    )
    return Drawn(tokens, found)
