"""A whole best-first search over a block's slots, with `PathCell` and its head, in one call.

It runs on one thread: each product has one row, and is over before another thread could wake.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftloop.kernels.cpu import simd, team
from draftloop.kernels.cpu.compiling import compiled, inner
from draftloop.kernels.cpu.linear import multiply_panel, new_matrix, new_tiles, prepare, put
from draftloop.kernels.cpu.panels import PANEL
from draftloop.kernels.cpu.pointwise import norm_scale, scale_row, swiglu_row
from draftloop.kernels.cpu.shortlist import dot, mark_levels, select


class Weights(NamedTuple):
    """The integers are the addresses of packed matrices."""

    inputs: int  # of a token's embedding, and then of its parent's code
    gate_up: int
    down: int
    outputs: int  # what a code adds to the logits, to the head's input, and to the slot's scale
    mlp_gain: np.ndarray
    code_gain: np.ndarray
    eps: float  # of the norms with those gains
    token_eps: float
    embedding: np.ndarray  # [vocab, hidden], the bits of bfloat16s
    head: np.ndarray  # likewise
    vocabulary: np.ndarray
    columns: np.ndarray  # [vocab]: each token's index in `vocabulary`, or -1
    copy_weight: np.ndarray  # [levels, hidden], as `head`. With no levels, nothing is copied
    copy_bias: np.ndarray


@inner()
def _product(
    member: team.Member, room: np.ndarray, x: np.ndarray, matrix: int, add: int, out: np.ndarray
) -> None:
    """out = x @ weight.T + add, for one row. `room` is a tile for any row, and `add` an address."""
    zero = np.int64(0)
    put(room, zero, zero, x)
    start = prepare(member, room, np.int64(1), matrix)
    for panel in range(-(-out.shape[1] // PANEL)):
        multiply_panel(room, start, zero, np.int64(1), matrix, panel, zero, np.float32(1), add, out)


@inner()
def _embed(bits: np.ndarray, eps: float, out: np.ndarray) -> None:
    for i in range(len(bits)):
        out[i] = np.uint32(np.uint32(bits[i]) << 16).view(np.float32)
    scale = norm_scale(out, eps)
    for i in range(len(out)):
        out[i] *= scale


@inner()
def _add_copies(
    w: Weights,
    text: np.ndarray,
    hidden: np.ndarray,
    levels: np.ndarray,
    bonuses: np.ndarray,
    scores: np.ndarray,
    names: np.ndarray,
) -> int:
    """Favour the text's tokens, as `CopyHead` does. Returns how many columns there now are."""
    count = len(w.vocabulary)
    for level in range(len(bonuses)):
        bonuses[level] = dot(hidden, w.copy_weight[level]) + w.copy_bias[level]
    mark_levels(text, len(bonuses) - 1, levels)
    for token in text:
        if levels[token]:
            column = w.columns[token]
            if column < 0:
                column, count = count, count + 1
                names[column], scores[column] = token, dot(hidden, w.head[token])
            scores[column] += bonuses[levels[token] - 1]
            levels[token] = 0
    return count


@inner()
def _insert(
    tokens: np.ndarray, parents: np.ndarray, chances: np.ndarray, node: Sequence[float]
) -> None:
    """Put a node in its place by chance, after any equal one. The last node drops out."""
    (token, parent, chance), at = node, len(chances) - 1
    while at and chance > chances[at - 1]:
        tokens[at], parents[at], chances[at] = tokens[at - 1], parents[at - 1], chances[at - 1]
        at -= 1
    tokens[at], parents[at], chances[at] = token, parent, chance


@compiled()
def search(
    w: Weights,
    logits: np.ndarray,
    normed: np.ndarray,
    slots: np.ndarray,
    text: np.ndarray,
    nodes: int,
    children: int,
    deepest: int,
    floor: float,
    typical: float,
    min_gain: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tokens, parents and chances of the likeliest `nodes`, likeliest first.

    Each slot has a row in `logits`, in `normed`, which gave those, and in `slots`, which ends with
    its drive. A node is expanded if a child with the `typical` share would add `min_gain` tokens.
    No child outranks its parent, so a node's place is final by the time that it is expanded.
    """
    size, hidden, width, end = len(w.vocabulary), normed.shape[1], len(w.mlp_gain), len(text)
    tokens, parents = np.zeros(nodes, np.int64), np.zeros(nodes, np.int64)
    chances, codes = np.full(nodes, -1.0), np.zeros((nodes + 1, width), np.float32)
    room = new_tiles(np.int64(1), max(hidden, width) + width)
    member = team.join(team.new_board(np.int64(1), np.int64(1)), np.int64(0), room.size)
    one = np.int64(1)
    inputs, x, y = (
        new_matrix(one, hidden + width)[0],
        new_matrix(one, width),
        new_matrix(one, width),
    )
    gate_up, activated = new_matrix(one, 4 * width), new_matrix(one, 2 * width)[0]
    added, line = new_matrix(one, size + hidden + 1), np.empty(end + deepest, np.int64)
    scores, names = np.empty(size + len(line), np.float32), np.empty(size + len(line), np.int64)
    levels, bonuses = np.zeros(len(w.columns), np.int16), np.empty(len(w.copy_bias), np.float32)
    best, shares = np.empty(children, np.int64), np.empty(children, np.float32)
    for i in range(end):
        line[i] = text[i]
    for i in range(size):
        names[i] = w.vocabulary[i]

    for node in range(-1, nodes - 1):
        chance, depth, above = 1.0 if node < 0 else chances[node], 0, node
        if node >= 0 and chance * typical - max(floor, chances[-1]) <= min_gain:
            break
        while above >= 0:
            above, depth = parents[above], depth + 1
        if depth == deepest:
            continue
        above = node
        for at in range(end + depth - 1, end - 1, -1):
            line[at], above = tokens[above], parents[above]

        slot, code = min(depth, len(slots) - 1), codes[node + 1]
        _embed(w.embedding[line[end + depth - 1]], w.token_eps, inputs[:hidden])
        for i in range(width):
            inputs[hidden + i] = 0 if node < 0 else codes[parents[node] + 1, i]
        _product(member, room, inputs, w.inputs, simd.address(slots[slot, hidden:]), x)
        scale_row(x[0], norm_scale(x[0], w.eps), w.mlp_gain, code)
        _product(member, room, code, w.gate_up, np.int64(0), gate_up)
        swiglu_row(gate_up[0, : 2 * width], gate_up[0, 2 * width :], activated)
        _product(member, room, activated, w.down, simd.address(x), y)
        scale_row(y[0], norm_scale(y[0], w.eps), w.code_gain, code)
        _product(member, room, code, w.outputs, np.int64(0), added)

        scale, own, count = np.float32(1) + added[0, -1], inputs[:hidden], size
        for i in range(size):
            scores[i] = scale * logits[slot, i] + added[0, i]
        if len(bonuses):
            for i in range(hidden):
                own[i] = scale * normed[slot, i] + added[0, size + i]
            count = _add_copies(w, line[: end + depth], own, levels, bonuses, scores, names)
        wanted = min(children, nodes - 1 - node)
        select(scores[:count], names, best[:wanted], shares[:wanted])
        for i in range(wanted):
            if not chance * shares[i] > chances[-1]:  # as it is not, if the weights hold a NaN
                break
            _insert(tokens, parents, chances, (best[i], node, chance * shares[i]))
    return tokens, parents, chances
