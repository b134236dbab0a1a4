"""Where a prompt's images lie among its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor


class ImageSpan(NamedTuple):
    """A run of placeholder tokens, and the encoder's output that the decoder takes for them."""

    start: int
    embeddings: Tensor  # [positions, hidden], on the target's device
    key: bytes  # a hash of all that the embeddings depend on
    bidirectional: bool = False  # its positions attend to each other, so one pass computes them

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)


def past_span(spans: Sequence[ImageSpan], position: int) -> int:
    """The first position from `position` on that holds text."""
    for span in spans:
        if span.start <= position < span.stop:
            position = span.stop
    return position


def text_positions(spans: Sequence[ImageSpan], length: int) -> np.ndarray:
    """The positions below `length` that hold text. Drafters see only these."""
    is_text = np.ones(length, bool)
    for span in spans:
        is_text[span.start : span.stop] = False
    return np.flatnonzero(is_text)
