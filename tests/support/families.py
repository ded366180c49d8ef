"""Tiny models of every MoE family that the engine runs, in which each of its features matters.

Every width is a multiple of 32, so that each format fits. Windows and chunks are shorter than the
prompts, limits are low enough to clamp, and no bias is zero.
"""

import torch

from lowroll import planning

import moe_types

_SIZES = {"hidden_size": 128, "intermediate_size": 96}
_EXPERTS = {"moe_intermediate_size": 96}
_GROUPS = {
    **_EXPERTS,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}

SETTINGS = {
    "deepseek_v3": {
        **_GROUPS,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "v_head_dim": 24,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "minimax_m2": {"rope_parameters": _HALF_ROTARY},
    "nemotron_h": {
        **_GROUPS,
        "hybrid_override_pattern": "ME*-M",
        "num_hidden_layers": 5,
        "head_dim": 16,
        "moe_shared_expert_intermediate_size": 64,
        "mamba_num_heads": 8,
        "mamba_head_dim": 20,
        "chunk_size": 8,
    },
    "step3p7": {
        **_EXPERTS,
        "share_expert_dim": 64,
        "moe_router_scaling_factor": 3.0,
        "layer_types": ["full_attention", "sliding_attention"],
        "sliding_window": 6,
        "swiglu_limits": [0, 0.7],
        "swiglu_limits_shared": [0, 0.5],
    },
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True},
    "qwen2_moe": {
        **_SHARED,
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
    },
    "qwen3_5_moe": {**_SHARED, "linear_value_head_dim": 24},
    "glm4_moe": {**_GROUPS, "use_qk_norm": True, "attention_bias": True},
    "mixtral": {"sliding_window": 6},
    "olmoe": {"clip_qkv": 1.5},
    "granitemoe": {"residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0},
    "gpt_oss": {"sliding_window": 6, "swiglu_limit": 1.2, "rope_parameters": _YARN},
    "llama4": {
        "intermediate_size_mlp": 64,
        "num_experts_per_tok": 1,
        "num_hidden_layers": 3,
        "moe_layers": [0, 2],
        "no_rope_layers": [1, 0, 1],
        "attention_chunk_size": 8,
        "floor_scale": 4,
        "attn_scale": 0.5,
    },
}
FEATURES = {
    "deepseek_v3": "Latent cache (MLA), YaRN, shared expert",
    "minimax_m2": "Partial rotary, norm over all heads",
    "nemotron_h": "Mamba-2, ungated relu², shared expert",
    "step3p7": "Sliding window, gated heads, clamps, shared expert",
    "qwen3_moe": "Norm by head",
    "qwen2_moe": "Sliding window, gated shared expert",
    "qwen3_5_moe": "Linear attention, gated attention and shared expert",
    "glm4_moe": "Partial rotary, biases, shared expert",
    "mixtral": "Sliding window",
    "olmoe": "Clipped QKV, norm over all heads",
    "granitemoe": "Multipliers, tied head",
    "gpt_oss": "Sinks, sliding window, biases, clamps, YaRN",
    "llama4": "Chunked attention, layers without rotary, weights on the inputs",
}
REAL_WEIGHTS = {"granitemoe": "Granite 3.1 1B-A400M"}


@torch.no_grad()
def model(model_type, seed=0, **changes):
    """Build a family's tiny random model, with these changes to its configuration."""
    hf_model = moe_types.model(model_type, seed, **{**_SIZES, **SETTINGS[model_type], **changes})
    for name, tensor in hf_model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # a buffer, with more bits than BF16 holds
            tensor.normal_(std=0.2, generator=torch.Generator().manual_seed(seed))
    return hf_model


def table():
    """Render the table of families in docs/families.md."""
    lines = [
        "| Type | Routing method | Tested with | Prefix cache | Real weights |",
        "|---" * 5 + "|",
    ]
    for name, settings in SETTINGS.items():
        config = moe_types.config(name, **settings)
        method = planning.family_of(config).routing(config.get_text_config()).method.name
        stateful = any("conv1d" in key for key in planning.meta_model(config).state_dict())
        real = REAL_WEIGHTS.get(name, "Not tried")
        cells = f"`{name}`", method, FEATURES[name], "No" if stateful else "Yes", real
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
