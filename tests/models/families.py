"""Settings for `tiny.write_target`: each native architecture, and its variants."""

import torch


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


SHORT = {"original_max_position_embeddings": 64}
UNGROUPED = {"num_key_value_heads": ..., "head_dim": ...}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN3_MOE = {"kind": "qwen3_moe", "moe_intermediate_size": 24, **EXPERTS}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GEMMA3 = {
    "kind": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "query_pre_attn_scalar": 40,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
QWEN3_5 = {
    "kind": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
} | rope("default", partial_rotary_factor=0.25, mrope_section=[1, 1, 0])
QWEN3_5_MOE = QWEN3_5 | {
    "kind": "qwen3_5_moe_text",
    "intermediate_size": ...,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
    "num_experts": 5,
    "num_experts_per_tok": 2,
}
MAMBA2 = {"kind": "mamba2", "num_heads": 4, "n_groups": 2, "state_size": 32, "chunk_size": 16}
MAMBA2 |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "intermediate_size"], ...)
GRANITE4 = MULTIPLIERS | {
    "kind": "granitemoehybrid",
    "layer_types": ["linear_attention", "full_attention"],
    "shared_intermediate_size": 48,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
HYBRIDS = {
    "qwen3_5": QWEN3_5 | {"kind": "qwen3_5", "tie_word_embeddings": True},
    "qwen3_5_text, yarn": QWEN3_5 | rope("yarn", factor=4.0, partial_rotary_factor=0.5, **SHORT),
    "qwen3_5_moe": QWEN3_5_MOE | {"kind": "qwen3_5_moe"},
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "mamba2": MAMBA2 | {"use_bias": True, "time_step_limit": (0.2, 1.5)},
    "granitemoehybrid": GRANITE4 | EXPERTS,
    "granitemoehybrid, dense": GRANITE4
    | {"num_local_experts": 0, "position_embedding_type": "rope"},
}
NATIVE = {
    "llama": {},
    "llama 2": {"num_key_value_heads": 4, "dtype": torch.float16},
    "llama, float32 and tied": {"tie_word_embeddings": True, "dtype": torch.float32},
    "llama, biases": {"attention_bias": True, "mlp_bias": True},
    "llama, linear": rope("linear", factor=4.0),
    "llama, dynamic": rope("dynamic", factor=4.0),
    "llama 3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "mistral": {"kind": "mistral", "sliding_window": 6},
    "qwen2": {"kind": "qwen2", "head_dim": ...},
    "qwen2, yarn": {"kind": "qwen2"} | rope("yarn", factor=4.0, **SHORT),
    "qwen2, some windows": {
        "kind": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 2,
        "max_window_layers": 1,
    },
    "qwen3": {"kind": "qwen3"},
    "qwen3_moe": QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3_moe, a dense layer": QWEN3_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "mixtral": {"kind": "mixtral", "sliding_window": 6, **EXPERTS},
    "granite": {"kind": "granite", "mlp_bias": True, "attention_bias": True, **MULTIPLIERS},
    "granitemoe": {"kind": "granitemoe", **MULTIPLIERS, **EXPERTS},
    "gpt_oss": {"kind": "gpt_oss", "sliding_window": 6, "swiglu_limit": 1.5, **EXPERTS}
    | rope("yarn", factor=4.0, truncate=False, **SHORT),
    "gemma3_text": GEMMA3 | {"final_logit_softcapping": 8.0},
    "gemma3": GEMMA3 | {"kind": "gemma3"},
    "idefics3": {"kind": "idefics3"},
    **HYBRIDS,
}
