"""Training samples packed into flat tensors on the host, so that no step loops over them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.base import Sample
from draftloop.drafters.parts.attention import Tiles, tiled
from draftloop.drafters.parts.cpu_bfloat16 import GRAIN, cpu_bfloat16

# Fixed, so that a step has as many operations whatever the batch. A CPU's batches are small, and
# its products are slow on few rows.
_CHUNKS, _CPU_CHUNKS = 4, 2
_ALIGNMENT = 8  # of a matrix's side, for tensor cores


class Layout(NamedTuple):
    """What a kind needs in its batches."""

    depths: int  # how many drafts from each root are trained
    lag: int = 1  # how far a text row's hidden states lie before its token
    layers: int = 0  # that attend to the text. With none, only the roots are text rows
    slots: int = 1  # queries per root, in one attention call


class Chunk(NamedTuple):
    """Consecutive rows of a batch, and the tokens that they are scored on."""

    rows: slice
    tokens: Tensor  # the draft vocabulary, then any tokens outside it that a row may copy
    # For a head that copies: the tokens of the rows' texts, with levels as in `Candidates`.
    columns: Tensor | None = None  # [seen]: where each is in `tokens`
    levels: Tensor | None = None  # [rows, seen]: 0 if it is not in that row's text


class Batch(NamedTuple):
    """Samples, one after another.

    There is a *row* for each answer token but the last. It is the root of one draft at each depth,
    and it is where the token after it is scored. *Text rows* are the drafter's inputs along the
    texts, and the last ones of each sample are its roots.
    """

    tokens: Tensor  # [text rows]
    taps: Tensor  # [text rows, taps, hidden]
    positions: Tensor  # [text rows]
    roots: Tensor  # [rows]: each one's text row
    firsts: Tensor  # [rows]: the first row of each one's sample
    paths: Tensor  # [depths, rows]: a row's token, and those that follow it
    hidden: Tensor  # [rows, hidden]: the target's head input, which gave the next token
    counted: Tensor  # [depths, rows]: False in a filler, or if a draft would start in the prompt
    chunks: tuple[Chunk, ...]
    tiles: Tiles | None  # of the roots, if there are layers
    text_tiles: Tiles | None  # of all text rows, if there are several
    branches: Any = None  # `BranchRows`, for a kind that trains on them


def packed(
    samples: Sequence[Sample],
    layout: Layout,
    vocabulary: np.ndarray,
    longest_match: int,
    device: torch.device,
) -> Batch:
    """A batch to send to `device`. It has copy candidates unless `longest_match` is 0."""
    grain = GRAIN if cpu_bfloat16(device, samples[0].hidden.shape[1]) else 1
    fillers = [_filler(samples, layout)] if grain > 1 else []
    samples = [*fillers, *samples]
    texts = [np.array(sample.text) for sample in samples]
    counts = [len(sample.hidden) - 1 for sample in samples]
    ends = [len(text) - 1 - layout.lag for text in texts]
    lengths = ends if layout.layers else counts
    spans = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    depths = np.arange(layout.depths)[:, None]
    parts = _CPU_CHUNKS if device.type == "cpu" else _CHUNKS
    tokens, taps, roots, paths = [], [], [], []
    for sample, text, span, end, count, stop in zip(
        samples, texts, spans, ends, counts, np.cumsum(lengths), strict=True
    ):
        tokens.append(text[span + layout.lag])
        taps.append(sample.taps[end - len(span) : end])
        roots.append(np.arange(stop - count, stop))
        paths.append(text.take(sample.prompt_length + depths + np.arange(count), mode="clip"))
    counted = _joined([np.arange(count) >= depths for count in counts])
    counted[:, : sum(counts[: len(fillers)])] = False
    alignment = 2 * grain if fillers else _ALIGNMENT
    return Batch(
        tokens=_joined(tokens),
        taps=torch.cat(taps),
        positions=_joined(spans),
        roots=_joined(roots),
        firsts=torch.from_numpy(np.repeat(np.cumsum(counts) - counts, counts)),
        paths=_joined(paths),
        hidden=torch.cat([sample.hidden[1:] for sample in samples]),
        counted=counted,
        chunks=_chunks(texts, counts, vocabulary, longest_match, parts, alignment),
        tiles=tiled(lengths, counts, layout.slots, grain) if layout.layers else None,
        text_tiles=tiled(lengths, lengths, 1, grain) if layout.layers > 1 else None,
    )


def _filler(samples: Sequence[Sample], layout: Layout) -> Sample:
    """A blank sample that brings the rows, and the text rows, to multiples of `GRAIN`."""
    rows = GRAIN - sum(len(sample.hidden) - 1 for sample in samples) % GRAIN
    text_rows = sum(len(sample.text) - 1 - layout.lag for sample in samples) + rows
    prompt = GRAIN - (text_rows - layout.lag) % GRAIN
    length, taps, hidden = prompt + rows + 1, samples[0].taps, samples[0].hidden
    return Sample(
        samples[0].text[:1] * length,
        prompt,
        taps.new_zeros(length - 1, *taps.shape[1:]),
        hidden.new_zeros(rows + 1, hidden.shape[1]),
    )


def _joined(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, -1))


def _chunks(
    texts: Sequence[np.ndarray],
    counts: Sequence[int],
    vocabulary: np.ndarray,
    longest: int,
    parts: int,
    alignment: int,
) -> tuple[Chunk, ...]:
    chunks, stops = [], np.cumsum(counts).tolist()
    for start, stop in pairwise(sorted({stops[-1] * n // parts for n in range(parts + 1)})):
        pieces = [
            (text[: len(text) - 1 - max(0, end - stop)], rows)
            for text, count, end in zip(texts, counts, stops, strict=True)
            if (rows := min(end, stop) - max(end - count, start)) > 0
        ]
        scored = (
            copy_candidates(pieces, vocabulary, longest, alignment) if longest else [vocabulary]
        )
        chunks.append(Chunk(slice(start, stop), *map(torch.from_numpy, scored)))
    return tuple(chunks)


def copy_candidates(
    pieces: Sequence[tuple[np.ndarray, int]],
    vocabulary: np.ndarray,
    longest: int,
    alignment: int = _ALIGNMENT,
) -> list[np.ndarray]:
    """A chunk's `tokens`, `columns` and `levels`.

    A piece is a text, and how many of its last tokens each end the text of one row.
    """
    seen = np.unique(np.concatenate([text for text, _ in pieces]))
    tokens, columns = copy_columns(seen, vocabulary, alignment)
    levels = [_levels(seen.searchsorted(x), rows, len(columns), longest) for x, rows in pieces]
    return [tokens, columns, np.concatenate(levels)]


def copy_columns(
    seen: np.ndarray, vocabulary: np.ndarray, alignment: int
) -> tuple[np.ndarray, np.ndarray]:
    """A chunk's `tokens` and `columns`, given the tokens of its texts in ascending order."""
    columns = vocabulary.searchsorted(seen)
    outside = vocabulary.take(columns, mode="clip") != seen
    padding = -(len(vocabulary) + outside.sum()) % alignment  # columns that no row has seen
    tokens = np.concatenate([vocabulary, seen[outside], np.zeros(padding, np.int64)])
    columns[outside] = np.arange(len(vocabulary), len(tokens) - padding)
    return tokens, np.concatenate([columns, np.arange(len(tokens) - padding, len(tokens))])


def _levels(text: np.ndarray, rows: int, width: int, longest: int) -> np.ndarray:
    """[rows, width]: each token's level after each of the last `rows` tokens of `text`."""
    lasts, first_seen = np.arange(len(text) - rows, len(text)), np.full(width, len(text))
    np.minimum.at(first_seen, text, np.arange(len(text)))
    levels = (first_seen <= lasts[:, None]).astype(np.int16)
    mark_matches(levels, np.broadcast_to(text, (rows, len(text))), lasts, longest)
    return levels


def mark_matches(levels: np.ndarray, texts: np.ndarray, lasts: np.ndarray, longest: int) -> None:
    """Raise the level of each token that continues a match. A row's text ends at its `lasts`."""
    ends = texts[np.arange(len(texts)), lasts]
    row, at = np.nonzero(texts == ends[:, None])  # `at` is where a match of the row's end ends
    matching = at < lasts[row]
    for length in range(1, longest + 1):
        row, at = row[matching], at[matching]
        if not len(row):
            break
        levels[row, texts[row, at + 1]] = length + 1
        matching = (at >= length) & (texts[row, at - length] == texts[row, lasts[row] - length])
