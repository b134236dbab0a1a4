"""From the target's logits to its next token, in PyTorch. Each row's result is as if it were alone.

This is the reference. It reads options back to the host to skip work, which costs a CPU nothing.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MOST_LOGPROBS = 20
IN_PROMPT, ENDS = 1, 2  # the bits of `Samplers.marks`
_USUAL_NUCLEUS = 256  # ranking the whole vocabulary costs milliseconds, and is seldom needed


class Option(IntEnum):
    """The columns of `Samplers.options`."""

    TEMPERATURE = 0  # 0: greedy
    TOP_K = 1  # 0: no limit
    TOP_P = 2
    MIN_P = 3
    ADJUSTED = 4  # 1 if the next four, or a bias, apply. If 0, the slot's tables hold anything
    REPETITION = 5
    FREQUENCY = 6
    PRESENCE = 7
    MIN_LENGTH = 8  # no token that `ENDS` is drawn for an earlier position
    LOGPROBS = 9  # 1 if they are wanted


_PENALTIES = [Option.FREQUENCY, Option.PRESENCE]


class Samplers(NamedTuple):
    """How the request in each slot samples."""

    options: Tensor  # [slots, Option] float64
    keys: Tensor  # [slots] int64, for `noise`
    bias: Tensor  # [slots, vocab] float32
    counts: Tensor  # [slots, vocab] int32: how often each token is in the answer so far
    marks: Tensor  # [slots, vocab] uint8


class SampledRows(NamedTuple):
    """Where the rows of logits stand."""

    slots: Tensor  # [rows] int64
    positions: Tensor  # [rows] int64: of the token that is drawn
    drafts: Tensor  # [rows, depth] int64: the path's tokens, which `counts` lacks. Padded with -1
    allowed: Tensor | None = None  # [rows, vocab] bool: a grammar's mask


class Scores(NamedTuple):
    """Log-probabilities under the target, before any sampling option changes them."""

    own: Tensor  # [rows] float32
    top: Tensor  # [rows, min(MOST_LOGPROBS, vocab)] float32, best first
    alternatives: Tensor  # likewise, int64: the tokens of `top`


class Drawn(NamedTuple):
    tokens: Tensor  # [rows] int64
    scores: Scores | None  # only the rows that asked are filled. May be None if none did


def noise(keys: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each key and position: that output of SplitMix64, seeded by the key.

    It depends on nothing else, so a tree's nodes all draw at once, and as plain decoding does.
    """
    x = keys.view(np.uint64) + positions.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def sample(logits: Tensor, samplers: Samplers, rows: SampledRows) -> Drawn:
    options = samplers.options.cpu().numpy()[rows.slots.cpu().numpy()]
    shaped = adjusted(logits, samplers, rows, options)
    tokens = _likeliest(shaped)
    if len(drawn := options[:, Option.TEMPERATURE].nonzero()[0]):
        keys, positions = samplers.keys[rows.slots].cpu().numpy(), rows.positions.cpu().numpy()
        chances = weights(shaped[drawn], options[drawn])
        tokens[drawn] = draw(chances, noise(keys[drawn], positions[drawn]))
    return Drawn(tokens, score(logits, tokens) if options[:, Option.LOGPROBS].any() else None)


def adjusted(logits: Tensor, samplers: Samplers, rows: SampledRows, options: np.ndarray) -> Tensor:
    """Logits in float32 after the bias, the penalties, `min_tokens` and the grammar, in that order.

    `options` has those of each row.
    """
    changed = options[:, Option.ADJUSTED].nonzero()[0]
    logits = logits.to(torch.float32, copy=bool(len(changed)))
    for row in changed:
        own, slot, path, x = options[row], int(rows.slots[row]), rows.drafts[row], logits[row]
        x += samplers.bias[slot]
        if (repetition := own[Option.REPETITION]) != 1 or own[_PENALTIES].any():
            counts = samplers.counts[slot] + path[path >= 0].bincount(minlength=len(x))
            seen = (counts + (samplers.marks[slot] & IN_PROMPT)).nonzero()[:, 0]
            values, counts = x[seen], counts[seen]
            values = torch.where(values > 0, values / repetition, values * repetition)
            x[seen] = values - counts * own[Option.FREQUENCY] - (counts > 0) * own[Option.PRESENCE]
        if rows.positions[row] < own[Option.MIN_LENGTH]:
            x.masked_fill_(samplers.marks[slot] >= ENDS, -torch.inf)
    return logits if rows.allowed is None else logits.where(rows.allowed, -torch.inf)


def _likeliest(logits: Tensor) -> Tensor:
    """Each row's argmax. On a CPU, NumPy's is vectorised and PyTorch's is not."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def weights(logits: Tensor, options: np.ndarray) -> Tensor:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p. Ties stay together."""
    vocab, own = logits.shape[1], options[:, : Option.ADJUSTED].copy()
    own[:, Option.TOP_K] = [min(k or vocab, vocab) for k in own[:, Option.TOP_K]]
    temperature, top_k, top_p, min_p = torch.from_numpy(own).to(logits.device).T[:, :, None]
    chances = (logits.double() / temperature).softmax(1)
    if limits := [int(k) for k in own[:, Option.TOP_K] if k < vocab]:
        last = chances.topk(max(limits)).values.gather(1, top_k.long().clamp(max=max(limits)) - 1)
        chances *= (chances >= last) | (top_k == vocab)
    if (own[:, Option.TOP_P] < 1).any():
        chances *= chances >= _nucleus_edge(chances, top_p)
    if own[:, Option.MIN_P].any():
        chances *= chances >= min_p * chances.amax(1, keepdim=True)
    return chances


def _nucleus_edge(chances: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the chance of the last token that it takes to make up `top_p`."""
    wanted = (top_p * chances.cumsum(1)[:, -1:]).where(top_p < 1, 0)
    for count in (min(_USUAL_NUCLEUS, chances.shape[1]), chances.shape[1]):
        ranked = chances.topk(count).values
        last = torch.searchsorted(ranked.cumsum(1), wanted)
        if (last < count).all():
            break
    return ranked.gather(1, last.clamp(max=count - 1)).where(top_p < 1, 0)


def draw(weights: Tensor, noise: np.ndarray) -> Tensor:
    """One token per row, by inverting its cumulative distribution at `noise`, in [0, 1)."""
    cumulative = weights.cumsum(1)
    levels = torch.from_numpy(1 - noise).to(weights.device)[:, None]
    tokens = torch.searchsorted(cumulative, levels * cumulative[:, -1:])
    return tokens[:, 0].clamp(max=weights.shape[1] - 1)


def score(logits: Tensor, tokens: Tensor) -> Scores:
    logprobs = logits.float().log_softmax(1)
    top, alternatives = logprobs.topk(min(MOST_LOGPROBS, logits.shape[1]))
    return Scores(logprobs.gather(1, tokens[:, None])[:, 0], top, alternatives)
