"""Logprobs and the likeliest tokens, with one program for each row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftloop.kernels.cuda.launch import dense, kernel, options
from draftloop.kernels.sampling import MOST_LOGPROBS, Scores

BLOCK = 4096  # logits at a time
LARGEST = tl.constexpr(3e38)
_UNIT = tl.constexpr(2.0**40)  # the best token's weight. 2**22 such weights fit an int64


@triton.jit
def load_logits(row: tl.tensor, token: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """Logits in float32, in which NaN counts as impossible and infinity as very large."""
    x = tl.load(row + token, token < vocab, float("-inf")).to(tl.float32)
    return tl.where(x >= -LARGEST, tl.minimum(x, LARGEST), float("-inf"))


@triton.jit
def lane_maxima(
    row: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each remainder of a token by `BLOCK`: the highest logit, and the first token with it."""
    lane = tl.arange(0, BLOCK)
    best, holder = tl.full([BLOCK], float("-inf"), tl.float32), lane
    for start in tl.range(0, vocab, BLOCK, loop_unroll_factor=4):
        x = load_logits(row, start + lane, vocab)
        best, holder = tl.maximum(best, x), tl.where(x > best, start + lane, holder)
    return best, holder


@triton.jit
def first_best(
    logits: tl.tensor, tokens: tl.tensor, vocab: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, and the lowest token that has it."""
    highest = tl.max(logits)
    return highest, tl.min(tl.where(logits == highest, tokens, vocab))


@triton.jit
def store_scores(
    row: tl.tensor,
    token: tl.tensor,
    own: tl.tensor,
    top: tl.tensor,
    alternatives: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    """Fill one row of `Scores`."""
    lane = tl.arange(0, BLOCK)
    best, holder = lane_maxima(row, vocab, BLOCK)
    highest = tl.maximum(tl.max(best), -LARGEST)
    # Integers add up alike in any order, so every kernel that calls this gets the same bits.
    weights = tl.full([BLOCK], 0, tl.int64)
    for start in range(0, vocab, BLOCK):
        weights += (tl.exp(load_logits(row, start + lane, vocab) - highest) * _UNIT).to(tl.int64)
    normaliser = tl.log(tl.maximum(tl.sum(weights).to(tl.float32) * (1 / _UNIT), 1.0))
    given = load_logits(row, tl.where(token < 0, vocab, token), vocab)
    tl.store(own, given - highest - normaliser)

    for place in range(TOP):
        logit, taken = first_best(best, holder, vocab)
        tl.store(top + place, logit - highest - normaliser)
        tl.store(alternatives + place, taken)
        # Only the lane that gave this token needs another candidate.
        others = taken % BLOCK + tl.arange(0, BLOCKS) * BLOCK
        x = load_logits(row, others, vocab)
        left = (x < logit) | ((x == logit) & (others > taken))
        following, its_token = first_best(
            tl.where(left, x, float("-inf")), tl.where(left, others, vocab), vocab
        )
        best = tl.where(lane == taken % BLOCK, following, best)
        holder = tl.where(lane == taken % BLOCK, its_token, holder)


@kernel("tokens")
def _score(
    logits: tl.tensor,
    tokens: tl.tensor,
    own: tl.tensor,
    top: tl.tensor,
    alternatives: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64)
    row, token = logits + at * vocab, tl.load(tokens + at)
    store_scores(
        row, token, own + at, top + at * TOP, alternatives + at * TOP, vocab, BLOCK, BLOCKS, TOP
    )


def constants(vocab: int) -> dict[str, int]:
    """The constants and the options of a launch over rows of logits.

    They are the same for all usual vocabularies, so a small one can check the binary that serves.
    """
    blocks = max(128, triton.next_power_of_2(triton.cdiv(vocab, BLOCK)))
    sizes = {"BLOCK": BLOCK, "BLOCKS": blocks, "TOP": min(MOST_LOGPROBS, vocab)}
    return {**sizes, "num_warps": 16, **options()}


def new_scores(logits: Tensor) -> Scores:
    count, top = len(logits), min(MOST_LOGPROBS, logits.shape[1])
    return Scores(
        logits.new_empty(count, dtype=torch.float32),
        logits.new_empty(count, top, dtype=torch.float32),
        logits.new_empty(count, top, dtype=torch.int64),
    )


def score(logits: Tensor, tokens: Tensor) -> Scores:
    scores, (count, vocab) = new_scores(logits), logits.shape
    _score[(count,)](dense(logits), tokens.contiguous(), *scores, vocab, **constants(vocab))
    return scores
