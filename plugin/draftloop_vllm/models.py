"""vLLM's EAGLE-3 models with a copy head, which then loads and swaps as any other weight does."""

from typing import Any

from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.qwen3_eagle3 import Eagle3Qwen3ForCausalLM

from draftloop_vllm.refusals import LONGEST_MATCH


class Eagle3CopyingLlama(Eagle3LlamaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.copy_head = _copy_head(self.config)


class Eagle3CopyingQwen3(Eagle3Qwen3ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.copy_head = _copy_head(self.config)


def _copy_head(config: Any) -> ReplicatedLinear:
    """It gives a bonus to each length of match, from zero to the longest."""
    lengths = getattr(config, LONGEST_MATCH) + 1
    return ReplicatedLinear(
        config.hidden_size, lengths, prefix="model.copy_head", return_bias=False
    )
