"""The arithmetic of copying, with fixed shapes and no host read.

A *column* is a token that a request's rows are scored on, and an *extra* is a column outside the
draft vocabulary. The vLLM plugin links to this file, so it imports nothing of draftloop.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IMPOSSIBLE = -1e4  # a logit; finite, so that a weight of zero cancels it
COPY_WINDOW = 4096  # the newest tokens of a text, from which the copy head drafts
CHAIN_EXTRAS = 64  # of each draft token in vLLM, whatever the batch's size


class Vocabulary(NamedTuple):
    """A draft vocabulary, which may be padded to a fixed size."""

    tokens: Tensor  # [size]
    bars: Tensor  # [size] added to the logits: `IMPOSSIBLE` for the padding
    columns: Tensor  # [the target's vocab] each token's index in `tokens`, or -1

    @classmethod
    def of(cls, tokens: Tensor, vocab: int) -> "Vocabulary":
        """One with no padding, made on the device."""
        columns = tokens.new_full((vocab,), -1)
        columns.scatter_(0, tokens, torch.arange(len(tokens), device=tokens.device))
        return cls(tokens, torch.zeros_like(tokens, dtype=torch.float32), columns)

    @staticmethod
    def arrays(tokens: np.ndarray, size: int, vocab: int) -> list[np.ndarray]:
        """The fields of a padded one, made on the host."""
        columns = np.full(vocab, -1)
        columns[tokens] = np.arange(len(tokens))
        bars = np.where(np.arange(size) < len(tokens), 0, IMPOSSIBLE).astype(np.float32)
        return [np.pad(tokens, (0, size - len(tokens))), bars, columns]


class CopyColumns:
    """What `Candidates` is on the host, for a batch and with a limit on the extras.

    Its columns are the vocabulary, the extras, and one that takes every other token of the text.
    """

    def __init__(
        self, vocabulary: Vocabulary, text: Tensor, longest: int, depth: int, most_extras: int
    ) -> None:
        """text: [requests, window], with -1 before a text's start. `depth` is that of the trees."""
        self._longest = longest
        size, vocab = len(vocabulary.tokens), len(vocabulary.columns)
        lengths = _match_lengths(text, longest)
        columns = vocabulary.columns[text].where(text >= 0, -1)
        strangers = text.where((columns < 0) & (text >= 0), vocab)
        extras = _extras(strangers, lengths, depth, vocab, min(most_extras, text.shape[1]))
        at = torch.searchsorted(extras, text).clamp(max=extras.shape[1] - 1)
        outside = (size + at).where(extras.gather(1, at) == text, size + extras.shape[1])
        # These three are [requests, nodes of the level, positions], with each node's path added.
        self._columns = columns.where(columns >= 0, outside)[:, None]
        self._text, self._lengths = text[:, None], lengths[:, None]

        extras = F.pad(extras, (0, 1), value=vocab)
        bars = vocabulary.bars.expand(len(text), -1), IMPOSSIBLE * (extras == vocab)
        self._bars = torch.cat(bars, 1)[:, None]
        self.extras = extras.clamp(max=vocab - 1)  # [requests, columns after the vocabulary]
        self.tokens = torch.cat([vocabulary.tokens.expand(len(text), -1), self.extras], 1)

    @classmethod
    def of_chain(cls, vocabulary: Vocabulary, text: Tensor, longest: int) -> "CopyColumns":
        """The columns of one draft token in vLLM. Each text ends with its chain so far."""
        return cls(vocabulary, text[:, -COPY_WINDOW:].contiguous(), longest, 1, CHAIN_EXTRAS)

    def logits(self, common: Tensor, extra: Tensor, bonuses: Tensor) -> Tensor:
        """[requests, nodes, columns] in float32, with each token's bonus for its longest match.

        The arguments are [requests, nodes, ...]: the LM head's logits for the vocabulary and for
        `extras`, and the copy head's `longest + 1` outputs.
        """
        logits = torch.cat([common, extra], 2) + self._bars
        levels = torch.zeros_like(logits, dtype=torch.int64)
        levels.scatter_reduce_(2, self._columns, self._lengths + 1, "amax")
        return logits.add_(F.pad(bonuses, (1, 0)).gather(2, levels))

    def descend(self, parents: Tensor, tokens: Tensor, columns: Tensor) -> None:
        """Go on to those children of the level's nodes. Each argument is [requests, width]."""
        above = parents[:, :, None].expand(-1, -1, self._text.shape[2])
        text, lengths = self._text.gather(1, above), self._lengths.gather(1, above)
        longer = (lengths + 1).clamp(max=self._longest) * (text == tokens[:, :, None])
        self._lengths, self._text = F.pad(longer, (1, 0)), torch.cat([text, tokens[:, :, None]], 2)
        self._columns = torch.cat([self._columns.gather(1, above), columns[:, :, None]], 2)


def _match_lengths(text: Tensor, longest: int) -> Tensor:
    """`lookup.match_lengths` for each row of `text`."""
    before = F.pad(text, (longest, 0), value=-1).unfold(1, longest, 1)
    same = (before[:, :-1] == before[:, -1:]) & (before[:, -1:] >= 0)
    back = torch.arange(longest - 1, -1, -1, device=text.device)
    return back.where(~same, longest).amin(2)


def _extras(outside: Tensor, lengths: Tensor, depth: int, vocab: int, count: int) -> Tensor:
    """[requests, count]: distinct tokens of `outside`, ascending, and padded with `vocab`.

    Those that a tree could reach by following a long match come first, and then the newest.
    """
    window = outside.shape[1]
    near = F.pad(lengths, (depth - 1, 0)).unfold(1, depth, 1).amax(2)
    merits = near * window + torch.arange(window, device=outside.device)
    keys = (outside << 32 | merits).sort().values
    tokens = keys >> 32
    best_of_token = tokens != F.pad(tokens[:, 1:], (0, 1), value=vocab)
    merits, at = (keys & 0xFFFFFFFF).where(best_of_token, -1).topk(count)
    return tokens.gather(1, at).where(merits >= 0, vocab).sort().values
