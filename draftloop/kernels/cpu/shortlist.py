"""A fused top-k for `CopyHead`, which also has the PyTorch reference."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftloop.kernels.cpu import simd
from draftloop.kernels.cpu.compiling import compiled, inner


@inner(fastmath={"reassoc", "contract"})
def dot(x: np.ndarray, bfloats: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * np.uint32(np.uint32(bfloats[i]) << 16).view(np.float32)
    return total


@inner(fastmath={"reassoc", "contract"})
def _sum_of_exps(scores: np.ndarray, top: np.float32) -> np.float32:
    total = np.float32(0)
    for i in range(len(scores)):
        total += simd.exp(scores[i] - top)
    return total


@inner()
def mark_levels(text: np.ndarray, longest: int, levels: np.ndarray) -> None:
    last = len(text) - 1
    for at in range(len(text)):
        match = 0
        while match < min(longest, at) and text[at - 1 - match] == text[last - match]:
            match += 1
        levels[text[at]] = max(levels[text[at]], match + 1)


@inner()
def select(scores: np.ndarray, names: np.ndarray, tokens: np.ndarray, shares: np.ndarray) -> None:
    """Write the best tokens, in order, and their shares of the softmax."""
    last = len(shares) - 1
    for i in range(len(shares)):
        tokens[i], shares[i] = names[i], -np.inf
    for column in range(len(scores)):
        if scores[column] > shares[last]:
            at = last
            while at and scores[column] > shares[at - 1]:
                tokens[at], shares[at] = tokens[at - 1], shares[at - 1]
                at -= 1
            tokens[at], shares[at] = names[column], scores[column]
    top = shares[0]
    total = max(_sum_of_exps(scores, top), np.float32(1)) if np.isfinite(top) else np.nan
    for i in range(len(shares)):
        shares[i] = np.exp(shares[i] - top) / total


@compiled()
def _shortlist(
    common: np.ndarray,
    hidden: np.ndarray,
    bonuses: np.ndarray,
    line: np.ndarray,
    paths: np.ndarray,
    vocabulary: np.ndarray,
    columns: np.ndarray,
    head: np.ndarray,
    tokens: np.ndarray,
    shares: np.ndarray,
) -> None:
    """`line` is the text, with room for a path at its end. `paths` are padded with -1."""
    size, start = len(vocabulary), len(line) - paths.shape[1]
    levels = np.zeros(len(columns), np.int16)
    scores, names = np.empty(size + len(line), np.float32), np.empty(size + len(line), np.int64)
    for column in range(size):
        names[column] = vocabulary[column]
    for row in range(len(common)):
        end, count = start, size
        for token in paths[row]:
            if token >= 0:
                line[end] = token
                end += 1
        mark_levels(line[:end], bonuses.shape[1] - 1, levels)
        for column in range(size):
            scores[column] = common[row, column]
        for token in line[:end]:
            if levels[token]:
                column = columns[token]
                if column < 0:
                    column, count = count, count + 1
                    names[column], scores[column] = token, dot(hidden[row], head[token])
                scores[column] += bonuses[row, levels[token] - 1]
                levels[token] = 0
        select(scores[:count], names, tokens[row], shares[row])


class Shortlist:
    def __init__(self, vocabulary: np.ndarray, head: Tensor) -> None:
        """`head` is [vocab, hidden], in bfloat16. It scores tokens outside `vocabulary`."""
        self._vocabulary, self._head = vocabulary, head.contiguous().view(torch.uint16).numpy()
        self._columns = np.full(len(head), -1, np.int32)
        self._columns[vocabulary] = np.arange(len(vocabulary))

    def __call__(
        self,
        scored: Sequence[np.ndarray],
        text: np.ndarray,
        paths: Sequence[list[int]],
        width: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and shares, [paths, width]. `scored` has, for each path, its logits over the
        vocabulary, the head's input, and the bonus for each level."""
        depth = max(map(len, paths))
        padded = np.array([path + [-1] * (depth - len(path)) for path in paths], np.int64)
        line = np.concatenate([text, padded[0]])
        tokens, shares = np.empty((len(paths), width), np.int64), np.empty((len(paths), width), "f")
        _shortlist(
            *scored, line, padded, self._vocabulary, self._columns, self._head, tokens, shares
        )
        return tokens, shares
