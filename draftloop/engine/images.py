"""The positions of a prompt that hold an image's embeddings in place of tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.engine.stream import Stream
from draftloop.models.vision.spans import ImageSpan


class ImageRows(NamedTuple):
    """The rows of a pass that are image positions."""

    rows: Tensor  # [n]
    embeddings: Tensor  # [n, hidden]
    prefix: Tensor  # [n]: how many positions each attends to


def image_rows(
    chunks: Iterable[tuple[Sequence[ImageSpan], range, int]], stream: Stream
) -> ImageRows | None:
    """A chunk is a request's spans, the positions that the pass computes, and their first row."""
    columns, embeddings = [], []
    for spans, text, first in chunks:
        for span in spans:
            start, stop = max(span.start, text.start), min(span.stop, text.stop)
            if start < stop:
                at = np.arange(start, stop)
                prefix = np.full_like(at, span.stop) if span.bidirectional else at + 1
                columns.append([at - text.start + first, prefix])
                embeddings.append(span.embeddings[start - span.start : stop - span.start])
    if not columns:
        return None
    rows, prefixes = stream.upload(np.concatenate(columns, 1))
    return ImageRows(rows, torch.cat(embeddings), prefixes)
