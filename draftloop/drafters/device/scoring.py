"""The output heads on the device."""

from torch import Tensor

from draftloop.drafters.device.copying import CopyColumns, Vocabulary
from draftloop.drafters.parts.heads import CopyHead, OutputHead

_EXTRAS = 16, 128  # a request's columns outside the vocabulary: the fewest and the most
_ALL_EXTRAS = 4096  # in a batch, where that leaves each the fewest. Every level reads their rows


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
    """Scores with a head that copies."""

    def __init__(self, head: CopyHead, columns: CopyColumns) -> None:
        self._copy, self._columns, self.tokens = head, columns, columns.tokens
        self._extra_rows = head.table()[columns.extras].to(head.kernels.dtype).mT

    def logits(self, outputs: Tensor) -> Tensor:
        head, hidden = self._copy, self._copy.norm(outputs)
        common, own, bonuses = (
            x.unflatten(0, (len(self.tokens), -1))
            for x in (head.logits(hidden), hidden, head.copy_head(hidden))
        )
        return self._columns.logits(common, own @ self._extra_rows, bonuses).flatten(0, 1)

    def descend(self, parents: Tensor, tokens: Tensor, columns: Tensor) -> None:
        self._columns.descend(parents, tokens, columns)


def scorer(head: OutputHead, vocabulary: Vocabulary, text: Tensor, depth: int) -> Scorer:
    """`text` is `Texts.tokens`, and `depth` that of the trees."""
    if not isinstance(head, CopyHead):
        return Scorer(head, vocabulary, len(text))
    extras = max(_EXTRAS[0], min(_EXTRAS[1], _ALL_EXTRAS // len(text)))
    return CopyScorer(head, CopyColumns(vocabulary, text, head.longest_match, depth, extras))
