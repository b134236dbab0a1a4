"""What vLLM 0.36 and SGLang 1.0 ask of a target, and the commands that serve exports."""

import json
from typing import Any

from draftloop.drafters.base import Drafter
from draftloop.registry.portable.layout import Format, Written

# The targets, by `model_type`, whose hidden states SGLang can hand to a drafter of each kind.
_SGLANG_BOTH = {
    *("llama", "llama4", "llama4_text", "mistral", "ministral3", "phi3", "qwen3", "qwen3_moe"),
    *("gemma4", "gemma4_text", "gemma4_unified", "gpt_oss", "exaone", "internlm3", "iquestcoder"),
    *("flint", "mellum"),
}
_SGLANG_TARGETS = {
    "dflash": _SGLANG_BOTH | {"beam", "ergo", "laguna", "mimo_v2_flash"},
    "eagle3": _SGLANG_BOTH
    | {"qwen2", "qwen2_moe", "gemma3", "gemma3_text", "glm4_moe", "apertus", "exaone_moe"}
    | {"minimax_m2", "param2moe", "sarvam_moe"},
}
# vLLM's own models for these give no hidden states. Its transformers back end does.
_VLLM_UNTAPPED = {
    *("gemma2", "gemma3_text", "mixtral", "gpt2", "opt", "falcon", "cohere", "cohere2"),
    *("glm4", "glm4_moe", "exaone4", "nemotron", "ernie4_5_moe"),
}


def check_target(drafter: Drafter, format_name: Format) -> None:
    """Raises a ValueError if the engine could not give the drafter its hidden states."""
    if format_name != "sglang" or drafter.kind not in _SGLANG_TARGETS:
        return
    target = drafter.target
    if (family := target.source.architecture) not in _SGLANG_TARGETS[drafter.kind]:
        raise ValueError(
            f"SGLang 1.0 cannot run {drafter.kind} on a {family} target, whose hidden states it "
            "does not collect for that kind. Use --format vllm"
        )
    first, last = int(drafter.kind == "dflash"), target.shape.layers - 1
    if drafter.taps[0] < first or drafter.taps[-1] > last:
        raise ValueError(
            f"its taps are {list(drafter.taps)}, and SGLang collects only the boundaries from "
            f"{first} to {last}. Use --format vllm"
        )


def command(drafter: Drafter, written: Written, format_name: Format, folder: str) -> list[str]:
    source = drafter.target.source
    if format_name == "sglang":
        return _sglang_command(written, source.name, folder)
    untapped = written.method in ("eagle3", "dflash") and source.architecture in _VLLM_UNTAPPED
    back_end = ["--model-impl", "transformers"] if untapped else []
    if format_name == "speculators":  # its config names the target
        return ["vllm", "serve", folder, *back_end]
    drafts = {"method": written.method, "model": folder, "num_speculative_tokens": written.drafts}
    return ["vllm", "serve", source.name, "--speculative-config", json.dumps(drafts), *back_end]


def _sglang_command(written: Written, target: str, folder: str) -> list[str]:
    flags: dict[str, Any] = {
        "algorithm": {"draft_model": "standalone"}.get(written.method, written.method).upper(),
        "draft-model-path": folder,
        "num-draft-tokens": written.drafts + 1,
    }
    if written.method != "dflash":
        flags |= {"num-steps": written.drafts, "eagle-topk": 1}
    words = [
        word for name, value in flags.items() for word in (f"--speculative-{name}", str(value))
    ]
    return ["python", "-m", "sglang.launch_server", "--model-path", target, *words]
