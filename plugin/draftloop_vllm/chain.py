"""One draft token's logits with copying, from vLLM's own buffers. Nothing here imports vLLM.

Shapes are fixed and no value is read, so a CUDA graph can hold all of it. No state is kept, so
there is none that a swap, a preemption or a reused slot could leave stale.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from draftloop_vllm.copying import COPY_WINDOW, CopyColumns, Vocabulary


class Requests(NamedTuple):
    """A batch that is being drafted for."""

    history: Tensor  # [slots, context] each slot's text, and beyond it what earlier ones left
    lengths: Tensor  # [slots] of the texts
    slots: Tensor  # [requests] of each row, or -1 for padding
    chains: Tensor  # [requests, draft tokens] stale from `step` on
    step: Tensor  # [] how many tokens each chain has so far

    def texts(self, vocab: int) -> Tensor:
        """[requests, window]: the end of each text with its chain, and -1 where it has no token."""
        context, steps = self.history.shape[1], self.chains.shape[1]
        back = torch.arange(-min(COPY_WINDOW, context + steps), 0, device=self.slots.device)
        in_chain, slots = back + self.step, self.slots.clamp(min=0)[:, None]
        positions = self.lengths[slots] + in_chain
        drafted = self.chains[:, in_chain.clamp(0, steps - 1)]
        accepted = self.history[slots, positions.clamp(0, context - 1)].long()
        tokens = drafted.where(in_chain >= 0, accepted)
        real = (self.slots[:, None] >= 0) & (positions >= 0) & (tokens >= 0) & (tokens < vocab)
        return tokens.where(real, -1)


def copying_logits(
    requests: Requests,
    vocabulary: Vocabulary,
    common: Tensor,
    bonuses: Tensor,
    score: Callable[[Tensor], Tensor],
) -> Tensor:
    """[requests, the target's vocab], with minus infinity for what is no candidate.

    `common` and `bonuses` are the outputs of the drafter's LM head and copy head. `score` gives the
    logits of some tokens for each request, by the target's LM head.
    """
    vocab = len(vocabulary.columns)
    columns = CopyColumns.of_chain(vocabulary, requests.texts(vocab), bonuses.shape[1] - 1)
    logits = columns.logits(common[:, None], score(columns.extras)[:, None], bonuses[:, None])
    # In the head's own type: vLLM verifies a sampled draft against a copy that it keeps in that.
    spread = common.new_full((len(common), vocab), -torch.inf)
    return spread.scatter_reduce_(1, columns.tokens, logits[:, 0].to(common.dtype), "amax")


def shard_logits(hidden: Tensor, tokens: Tensor, rows: Tensor, first: int, end: int) -> Tensor:
    """[requests, tokens] by the `rows` of tokens `first` to `end`, and zero for any other token."""
    held = (tokens >= first) & (tokens < end)
    chosen = rows[(tokens - first).where(held, 0)].to(hidden.dtype)
    return (chosen @ hidden[:, :, None])[:, :, 0].where(held, 0)
