"""The target's part of a step: a forward pass, then sample, accept and move KV, with no host read.

Every shape follows from the `Bucket`, so on CUDA this is one graph. A CPU runs it eagerly.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from draftloop.engine.acceptance import accepted_rows, sample_reached
from draftloop.engine.arrays import Array, library, tensor_of, view_like
from draftloop.engine.batch import Inputs
from draftloop.engine.images import ImageRows
from draftloop.engine.slots import RequestSlots
from draftloop.kernels.reference import Kernels
from draftloop.kernels.rows import Rows, kv_slots
from draftloop.kernels.sampling import SampledRows, Scores
from draftloop.models.cache.states import StatePass
from draftloop.models.runner import Runner

DEEPEST = 16  # of a tree in a graph. A deeper one runs eagerly


class DeviceTrees(NamedTuple):
    """The trees that were drafted on the device, by request slot. Parents come before children."""

    tokens: Tensor  # [slots, nodes]
    paths: Tensor  # [slots, nodes, DEEPEST]: the nodes from below the root to each, padded with -1


class Verified(NamedTuple):
    """What a pass leaves on the device. It is valid until the next one."""

    logits: Tensor  # [scored, vocab]
    boundaries: Sequence[Tensor]  # layers + 1 of [rows, hidden]
    kv_slots: Tensor  # [rows]
    moves: tuple[Tensor, Tensor] | None  # the KV slots from and to which accepted nodes went
    kept: Array  # [requests, 1 + depth]: the root's row and the accepted ones, padded with -1
    emitted: Array  # likewise: the token that was drawn at each of them
    scores: Scores | None  # [scored]
    drafts: Array  # [rows, depth]: the tokens from below the root to each node, padded with -1
    states: StatePass | None = None  # it stays valid, for the nodes that the host accepts


class Verifier:
    def __init__(
        self,
        runner: Runner,
        kernels: Kernels,
        cache: Tensor,
        windowed: Tensor | None,
        slots: RequestSlots,
    ) -> None:
        self._runner, self._kernels, self._slots = runner, kernels, slots
        self._cache, self._windowed = cache, windowed

    def __call__(
        self,
        inputs: Inputs,
        trees: DeviceTrees | None,
        greedy: bool = False,
        lazily: bool = False,
        forwarded: Callable[[], None] = lambda: None,
        images: ImageRows | None = None,
        prompts: tuple[Tensor, Tensor] | None = None,
    ) -> Verified:
        """`greedy` promises that no request has any option. `lazily` uses `sample_reached`.

        `prompts` are the rows of prompt tokens, and their embeddings.
        """
        slots, kernels, scored, xp = self._slots, self._kernels, inputs.scored, library(inputs.slot)
        tokens, path, positions, offsets, own, rows = self._place(inputs, trees)
        if images:
            prefix = rows.prefix.index_copy(0, images.rows, images.prefix)
            rows = replace(rows, prefix=prefix, embedded=(images.rows, images.embeddings))
        ids = tensor_of(tokens)
        if prompts:
            ids, rows = ids.clamp(min=0), replace(rows, embedded=_joined(rows.embedded, prompts))
        if slots.recent:
            rows = self._with_recent(rows, slots.recent.tensor, tensor_of(offsets))
        logits, boundaries, states = self._runner.run(ids, rows, tensor_of(scored))
        forwarded()

        drafts = xp.where(path >= 0, tokens[path], -1) if path.shape[1] else path
        some, columns = len(scored) < len(tokens), (inputs.sampler, positions + 1, drafts)
        sampled = SampledRows(*(tensor_of(x[scored] if some else x) for x in columns))
        if lazily and not greedy:
            found, scores = sample_reached(kernels, logits, slots.samplers, sampled, slots.spare)
        else:
            found, scores = kernels.sample(logits, slots.samplers, sampled)
        drawn = view_like(tokens, found)
        if some:
            drawn = xp.zeros_like(tokens)
            drawn[scored] = view_like(tokens, found)

        kept, moves = inputs.roots[:, None], None
        if depth := path.shape[1]:
            kept = accepted_rows(drawn, drafts, path, inputs.root, inputs.owner, inputs.roots)
            nodes, places = kept[:, 1:], kept[:, :1] + xp.arange(1, depth + 1, device=path.device)
            places = xp.where(nodes >= 0, places, nodes)
            moves = tensor_of(own[nodes]), tensor_of(own[places])
            if len(self._cache):
                kernels.move(self._cache, *moves)
            if self._windowed is not None and rows.windowed:
                recent = view_like(own, rows.windowed.slots)
                kernels.move(self._windowed, tensor_of(recent[nodes]), tensor_of(recent[places]))
            if states:
                states.commit(tensor_of(nodes[nodes >= 0]).cpu().numpy())
        emitted = xp.where(kept >= 0, drawn[kept], -1)
        view_like(tokens, slots.cached)[inputs.slots] += inputs.texts
        slots.append(inputs.slots, emitted, counted=not greedy)
        return Verified(
            logits, boundaries, rows.slots, moves, kept, emitted, scores, drafts, states
        )

    def _with_recent(self, rows: Rows, table: Tensor, offsets: Tensor) -> Rows:
        if self._windowed is None:
            return replace(rows, snapshots=table)
        own = kv_slots(table, rows.owner, offsets)
        return replace(rows, windowed=replace(rows, slots=own, pages=table))

    def _place(
        self, inputs: Inputs, trees: DeviceTrees | None
    ) -> tuple[Array, Array, Array, Array, Array, Rows]:
        """Each row's token, path, position, offset and KV slot, given the texts' lengths."""
        slots, slot, path, xp = self._slots, inputs.slot, inputs.path, library(inputs.slot)
        cached, text, pages = (
            view_like(slot, x) for x in (slots.cached, slots.text, slots.pages.tensor)
        )
        offsets = cached[slot] + inputs.step
        tokens, own = text[slot, offsets], kv_slots(pages, slot, offsets)
        if path.shape[1]:
            draft = inputs.draft
            if trees is not None:
                ours, nodes = inputs.node >= 0, trees.paths[slot, inputs.node, : path.shape[1]]
                draft = trees.tokens[slot, inputs.node].where(ours, draft)
                path = (inputs.root[:, None] + 1 + nodes).where(ours[:, None] & (nodes >= 0), path)
            real, end = path >= 0, offsets[inputs.root]
            tokens, branch = xp.where(real[:, 0], draft, tokens), xp.where(real, offsets[path], -1)
            positions = end + real.sum(1)
        else:
            positions, end, branch = offsets, offsets, xp.full_like(offsets[:, None], -1)
        places = map(tensor_of, (positions, own, end + 1, branch, slot, inputs.rank, pages))
        return tokens, path, positions, offsets, own, Rows(*places)


def _joined(
    one: tuple[Tensor, Tensor] | None, other: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Two sets of embedded rows, as one."""
    return (torch.cat([one[0], other[0]]), torch.cat([one[1], other[1]])) if one else other
