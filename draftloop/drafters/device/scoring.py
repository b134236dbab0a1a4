"""The output heads on the device. A *column* is a token that a request's rows are scored on."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.parts.heads import CopyHead, OutputHead
from draftloop.drafters.parts.vocabulary import IMPOSSIBLE

COPY_WINDOW = 4096  # the newest tokens of a text, from which the copy head drafts
_EXTRAS = 16, 128  # a request's columns outside the vocabulary: the fewest and the most
_ALL_EXTRAS = 4096  # in a batch, where that leaves each the fewest. Every level reads their rows


class Vocabulary(NamedTuple):
    """A draft vocabulary, padded to a fixed size."""

    tokens: Tensor  # [size]
    bars: Tensor  # [size] added to the logits: `IMPOSSIBLE` for the padding
    columns: Tensor  # [the target's vocab] each token's index in `tokens`, or -1

    @staticmethod
    def arrays(tokens: np.ndarray, size: int, vocab: int) -> list[np.ndarray]:
        columns = np.full(vocab, -1)
        columns[tokens] = np.arange(len(tokens))
        bars = np.where(np.arange(size) < len(tokens), 0, IMPOSSIBLE).astype(np.float32)
        return [np.pad(tokens, (0, size - len(tokens))), bars, columns]


class Scorer:
    """Scores the levels of one step's trees, from the roots down."""

    def __init__(self, head: OutputHead, vocabulary: Vocabulary, requests: int) -> None:
        self._head, self._bars = head, vocabulary.bars
        self.tokens = vocabulary.tokens.expand(requests, -1)  # [requests, columns]

    def logits(self, outputs: Tensor) -> Tensor:
        """[requests * width, columns] in float32, from the outputs of a level's nodes."""
        return self._head.score(outputs, [(None, len(outputs))])[0] + self._bars

    def descend(self, parents: Tensor, tokens: Tensor, columns: Tensor) -> None:
        """Go on to those children of the level's nodes. Each argument is [requests, width]."""


class CopyScorer(Scorer):
    """What `Candidates` does on the host, within `COPY_WINDOW` and with a limit on the extras.

    Its columns are the vocabulary, the extras, and one that takes every other token of the text.
    """

    def __init__(self, head: CopyHead, vocabulary: Vocabulary, text: Tensor, depth: int) -> None:
        """`text` is `Texts.tokens`, and `depth` that of the trees."""
        self._copy = head
        size, vocab = len(vocabulary.tokens), len(vocabulary.columns)
        lengths = _match_lengths(text, head.longest_match)
        columns = vocabulary.columns[text].where(text >= 0, -1)
        extras = _extras(text.where((columns < 0) & (text >= 0), vocab), lengths, depth, vocab)
        at = torch.searchsorted(extras, text).clamp(max=extras.shape[1] - 1)
        outside = (size + at).where(extras.gather(1, at) == text, size + extras.shape[1])
        # These three are [requests, nodes of the level, positions], with each node's path added.
        self._columns = columns.where(columns >= 0, outside)[:, None]
        self._text, self._lengths = text[:, None], lengths[:, None]

        extras = F.pad(extras, (0, 1), value=vocab)
        bars = vocabulary.bars.expand(len(text), -1), IMPOSSIBLE * (extras == vocab)
        self._bars, extras = torch.cat(bars, 1)[:, None], extras.clamp(max=vocab - 1)
        self.tokens = torch.cat([vocabulary.tokens.expand(len(text), -1), extras], 1)
        self._extra_rows = head.table()[extras].to(head.kernels.dtype).mT

    def logits(self, outputs: Tensor) -> Tensor:
        head, requests = self._copy, len(self.tokens)
        hidden = head.norm(outputs)
        common, own, bonuses = (
            x.unflatten(0, (requests, -1))
            for x in (head.logits(hidden), hidden, F.pad(head.copy_head(hidden), (1, 0)))
        )
        logits = torch.cat([common, own @ self._extra_rows], 2) + self._bars
        levels = torch.zeros_like(logits, dtype=torch.int64)
        levels.scatter_reduce_(2, self._columns, self._lengths + 1, "amax")
        return logits.add_(bonuses.gather(2, levels)).flatten(0, 1)

    def descend(self, parents: Tensor, tokens: Tensor, columns: Tensor) -> None:
        above = parents[:, :, None].expand(-1, -1, self._text.shape[2])
        text, lengths = self._text.gather(1, above), self._lengths.gather(1, above)
        longer = (lengths + 1).clamp(max=self._copy.longest_match) * (text == tokens[:, :, None])
        self._lengths, self._text = F.pad(longer, (1, 0)), torch.cat([text, tokens[:, :, None]], 2)
        self._columns = torch.cat([self._columns.gather(1, above), columns[:, :, None]], 2)


def scorer(head: OutputHead, vocabulary: Vocabulary, text: Tensor, depth: int) -> Scorer:
    if isinstance(head, CopyHead):
        return CopyScorer(head, vocabulary, text, depth)
    return Scorer(head, vocabulary, len(text))


def _match_lengths(text: Tensor, longest: int) -> Tensor:
    """`lookup.match_lengths` for each row of `text`."""
    before = F.pad(text, (longest, 0), value=-1).unfold(1, longest, 1)
    same = (before[:, :-1] == before[:, -1:]) & (before[:, -1:] >= 0)
    back = torch.arange(longest - 1, -1, -1, device=text.device)
    return back.where(~same, longest).amin(2)


def _extras(outside: Tensor, lengths: Tensor, depth: int, vocab: int) -> Tensor:
    """[requests, extras]: distinct tokens of `outside`, ascending, and padded with `vocab`.

    Those that a tree could reach by following a long match come first, and then the newest.
    """
    requests, window = outside.shape
    count = min(window, max(_EXTRAS[0], min(_EXTRAS[1], _ALL_EXTRAS // requests)))
    near = F.pad(lengths, (depth - 1, 0)).unfold(1, depth, 1).amax(2)
    merits = near * window + torch.arange(window, device=outside.device)
    keys = (outside << 32 | merits).sort().values
    tokens = keys >> 32
    best_of_token = tokens != F.pad(tokens[:, 1:], (0, 1), value=vocab)
    merits, at = (keys & 0xFFFFFFFF).where(best_of_token, -1).topk(count)
    return tokens.gather(1, at).where(merits >= 0, vocab).sort().values
