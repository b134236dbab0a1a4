"""vLLM's EAGLE-3 speculator, whose drafts may also be copied from the request's own text."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.utils import get_target_lm_head

from draftloop_vllm.chain import Requests, copying_logits, shard_logits
from draftloop_vllm.copying import Vocabulary
from draftloop_vllm.refusals import check_head


class CopyingSpeculator(EagleSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        self._states = req_states

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        language_model = getattr(target_model, "get_language_model", lambda: target_model)()
        head = get_target_lm_head(target_model, language_model)
        self._target_head = getattr(head, "base_layer", head)  # under any LoRA adapter
        check_head(self._target_head, self.draft_model_config.get_hidden_size())
        return super().load_draft_model(target_model, target_attn_layer_names)

    def compute_draft_logits(self, hidden_states: Tensor, spec_step_idx: int) -> Tensor:
        """The step is read from a tensor, since vLLM may replay one graph for every step."""
        model, states, rows = self.model, self._states, len(hidden_states)
        requests = Requests(
            history=states.all_token_ids.gpu,
            lengths=states.total_len.gpu,
            slots=self.idx_mapping[:rows],
            chains=self.draft_tokens[:rows],
            step=self.current_draft_step,
        )
        tokens = torch.arange(model.config.draft_vocab_size, device=self.device)
        if model.draft_id_to_target_id is not None:
            tokens = tokens + model.draft_id_to_target_id
        return copying_logits(
            requests,
            Vocabulary.of(tokens, self.vocab_size),
            model.logits_processor(model.lm_head, hidden_states),
            model.model.copy_head(hidden_states),
            partial(self._target_logits, hidden_states),
        )

    def _target_logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Each token's row is on one rank, so the sum is exact, and all ranks draft alike."""
        head, shard = self._target_head, self._target_head.shard_indices
        held = shard.org_vocab_start_index, shard.org_vocab_end_index
        logits = shard_logits(hidden, tokens, head.weight, *held)
        return tensor_model_parallel_all_reduce(logits) if head.tp_size > 1 else logits
