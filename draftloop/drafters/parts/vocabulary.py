"""The tokens that a drafter can propose: a fixed frequent set, and the request's own."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftloop.drafters.base import Sample, answers_in
from draftloop.drafters.device.copying import IMPOSSIBLE
from draftloop.drafters.training_free.lookup import match_lengths


def token_conflict(tokenizer: Any, targets: Any) -> str | None:
    """Why a drafter with `tokenizer` cannot use the target's token ids, or None if it can.

    Either may have tokens that the other lacks, and each may name a spare id as it likes.
    """
    own, theirs = tokenizer.get_vocab(), targets.get_vocab()
    added = {*tokenizer.get_added_vocab().values(), *targets.get_added_vocab().values()}
    names = {number: token for token, number in theirs.items()}
    for token, number in sorted(own.items(), key=lambda pair: pair[1]):
        if theirs.get(token, number) != number:
            return f"{token!r} has the id {number}, and in the target {theirs[token]}"
        if names.get(number, token) != token and number not in added:
            return f"the id {number} is {token!r}, and in the target {names[number]!r}"
    return None


def answer_counts(samples: Iterable[Sample], vocab: int) -> Tensor:
    counts = torch.zeros(vocab, dtype=torch.int64)
    for answer in answers_in(samples):
        counts += torch.tensor(answer).bincount(minlength=vocab)
    return counts


def frequent_tokens(counts: Tensor, coverage: float, limit: int) -> Tensor:
    """The fewest tokens that make up `coverage` of the counts, in ascending order."""
    ranked, tokens = counts.sort(descending=True, stable=True)
    needed = int((ranked.cumsum(0) < coverage * ranked.sum()).sum()) + 1
    return tokens[: min(needed + -needed % 64, limit)].sort().values


class FixedVocabulary(NamedTuple):
    """A draft vocabulary whose size a server has fixed, and perhaps its tokens too."""

    size: int
    tokens: tuple[int, ...] | None = None

    def choose(self, counts: Tensor, held: np.ndarray) -> Tensor:
        """The most frequent tokens, ascending. Ties go to those `held` already, then to low ids."""
        if self.tokens is not None:
            return torch.tensor(self.tokens)
        ranks = 2 * counts
        ranks[held] += 1
        return ranks.argsort(descending=True, stable=True)[: self.size].sort().values


class Columns:
    """The tokens that some rows of one request are scored on."""

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens


class Candidates(Columns):
    """The columns of a head that copies: the draft vocabulary, and then the `extra` tokens, which
    are outside it but occur in a row's text. A token that occurs has a *level*: 1, plus the length
    of lookup's longest match that it would continue.
    """

    def __init__(
        self,
        texts: Sequence[np.ndarray],
        vocabulary: np.ndarray,
        longest: int,
        device: torch.device,
    ) -> None:
        seen = np.unique(np.concatenate(texts))
        levels = np.zeros((len(texts), len(seen)), np.int64)
        for row, text in zip(levels, texts, strict=True):
            np.maximum.at(row, seen.searchsorted(text), match_lengths(text, longest) + 1)
        columns = vocabulary.searchsorted(seen)
        outside = vocabulary.take(columns, mode="clip") != seen
        columns[outside] = len(vocabulary) + np.arange(outside.sum())

        super().__init__(np.concatenate([vocabulary, seen[outside]]))
        self.extra = torch.from_numpy(seen[outside]).to(device)
        self._columns = torch.from_numpy(columns).to(device)  # [seen]
        self._levels = torch.from_numpy(levels).to(device)  # [rows, seen]
        self._barred = torch.from_numpy(outside & (levels == 0)).to(device)

    def logits(self, in_vocabulary: Tensor, hidden: Tensor, head: Tensor) -> Tensor:
        """The logits of all columns. The full LM `head` scores the extra tokens."""
        return torch.cat([in_vocabulary, F.linear(hidden, head[self.extra].to(hidden.dtype))], 1)

    def favour(self, logits: Tensor, bonuses: Tensor) -> Tensor:
        """Add to each token its level's bonus. bonuses: [rows, longest + 1], for the last rows."""
        first = len(self._levels) - len(logits)
        added = F.pad(bonuses, (1, 0)).gather(1, self._levels[first:])
        return logits.index_add(
            1, self._columns, added.masked_fill(self._barred[first:], IMPOSSIBLE)
        )
