"""N-gram rescoring of blockwise drafts (Kim et al., 2024).

Independent heads do not know the tokens drafted before theirs, and an n-gram model does. The paper
counts n-grams in a public corpus, and searches a lattice for the best chain. Ours counts them in
the request's text and its route's past answers, and rescores each node's children as the tree
grows. The counts are never part of a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.base import Origin
from draftloop.drafters.parts.tree_policy import Search, State
from draftloop.drafters.training_free.suffix import Suffix

_UNSEEN = 0.01  # the n-gram model's share for a token that never followed
_WEIGHT = 1.5  # of its log shares, beside the heads' logits


@dataclass
class RoutedState(State):
    origin: Origin = field(default_factory=Origin)


class NgramModel(Suffix):
    """What `suffix` remembers, under the same rules, as a model that scores other drafts."""

    kind = "ngram"  # so it shares no index with a `suffix`, which would then count answers twice

    def bonuses(self, searches: Sequence[Search], vocabulary: np.ndarray) -> Tensor:
        """[frontier nodes, vocabulary]: what to add to each token's logit after each node."""
        rows = []
        for search in searches:
            state = search.state
            assert isinstance(state, RoutedState)
            for path in search.paths():
                found = self.shares(np.append(state.text, np.array(path, int)), state.origin)
                tokens, shares = np.fromiter(found, int), np.fromiter(found.values(), np.float32)
                columns = vocabulary.searchsorted(tokens)
                inside = vocabulary.take(columns, mode="clip") == tokens
                rows.append(row := np.full(len(vocabulary), _UNSEEN, np.float32))
                row[columns[inside]] += shares[inside]
        return torch.from_numpy(_WEIGHT * np.log(rows))
