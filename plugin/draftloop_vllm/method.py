"""The settings of the speculative method `draftloop`. Every process of vLLM imports this."""

from typing import Any

from vllm import ModelRegistry
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig

from draftloop_vllm.refusals import CannotCopy, check_settings

# For each architecture that an export states, the one in `models.py` that adds a copy head.
_COPYING = {
    "LlamaForCausalLMEagle3": "Eagle3CopyingLlama",
    "Eagle3Qwen3ForCausalLM": "Eagle3CopyingQwen3",
}


class CopyingConfig(Eagle3SpeculatorConfig):
    speculator_class = "draftloop_vllm.speculator.CopyingSpeculator"
    prefer_dense_token_history = True

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        check_settings(spec)
        stated = spec.draft_model_config.hf_config
        if (architecture := _COPYING.get(stated.architectures[0])) is None:
            raise CannotCopy(f"{spec.model} is a {stated.architectures[0]}, and not an EAGLE-3")
        stated.architectures = [architecture]
        super().adapt_draft_model_config(spec)


def register_models() -> None:
    for name in _COPYING.values():
        ModelRegistry.register_model(name, f"draftloop_vllm.models:{name}")
