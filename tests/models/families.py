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
}
