"""The copy head as the vLLM plugin runs it, so that the gate scores what a server drafts."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from draftloop.drafters.device.copying import CopyColumns, Vocabulary
from draftloop.drafters.device.scoring import CopyScorer
from draftloop.drafters.parts.heads import CopyHead, FrozenHead
from draftloop.drafters.parts.tree_policy import Search, Shortlisted
from draftloop.kernels.reference import Kernels


class PluginHead(CopyHead):
    """Drafts chains, within the plugin's window and its limit on tokens outside the vocabulary."""

    def pack(self, kernels: Kernels) -> None:
        FrozenHead.pack(self, kernels)  # it has no use for the compiled shortlist
        self.copy_head.to(kernels.device, kernels.dtype)
        tokens = torch.from_numpy(self.vocabulary).to(kernels.device)
        self._vocabulary = Vocabulary.of(tokens, self.target.shape.vocab)

    def likeliest(self, searches: list[Search], outputs: Tensor) -> Iterator[Shortlisted]:
        for search, output in zip(searches, outputs, strict=True):
            [chain] = search.paths()
            text = torch.from_numpy(np.append(search.state.text, np.array(chain, int)))[None]
            columns = CopyColumns.of_chain(
                self._vocabulary, text.to(output.device), self.longest_match
            )
            shares, at = CopyScorer(self, columns).logits(output[None]).softmax(1).topk(1)
            yield columns.tokens.gather(1, at).cpu().numpy(), shares
