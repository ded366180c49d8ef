"""Tiny models of every family that the engine runs, in which each of its features matters.

Every width is a multiple of 32, so that each format fits. Windows and chunks are shorter than the
prompts, limits are low enough to clamp, and no bias is zero.
"""

import pytest
import torch

from lowroll import planning

import moe_types
import tiny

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

_LATENT = {**_GROUPS, "q_lora_rank": 64, "kv_lora_rank": 32, "v_head_dim": 24}
_NEMOTRON = {
    **_GROUPS,
    "hybrid_override_pattern": "ME*-M",
    "num_hidden_layers": 5,
    "head_dim": 16,
    "moe_shared_expert_intermediate_size": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 20,
    "chunk_size": 8,
}
_MULTIPLIERS = {"residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
_GEMMA = {**_EXPERTS, "sliding_window": 6, "final_logit_softcapping": 3.0}

SETTINGS = {
    "deepseek_v3": {**_LATENT, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": {**_LATENT, "n_group": 1, "topk_group": 1},
    "minimax_m2": {"rope_parameters": _HALF_ROTARY},
    "nemotron_h": _NEMOTRON,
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
    "qwen3_next": {**_SHARED, "linear_value_head_dim": 24},
    "qwen3_vl_moe": {
        **_EXPERTS,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
    },
    "glm4_moe": {**_GROUPS, "use_qk_norm": True, "attention_bias": True},
    "dots1": {**_GROUPS, "norm_topk_prob": True},
    "mixtral": {"sliding_window": 6},
    "olmoe": {"clip_qkv": 1.5},
    "granitemoe": _MULTIPLIERS,
    "granitemoehybrid": {**_MULTIPLIERS, "shared_intermediate_size": 64},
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
    "gemma4": _GEMMA,
    "lfm2_moe": {**_EXPERTS, "conv_bias": True, "routed_scaling_factor": 1.5},
    "ernie4_5_moe": _EXPERTS,
    "hunyuan_v1_moe": {
        "moe_topk": [2, 2],
        "num_experts_per_tok": [2, 2],
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0, "alpha": 1e3},
    },
    "phimoe": {
        "attention_bias": True,
        "lm_head_bias": True,
        "sliding_window": 6,
        "router_jitter_noise": 0.2,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "original_max_position_embeddings": 32,
            "short_factor": [1 + i / 8 for i in range(16)],
            "long_factor": [1.0 + i for i in range(16)],
            "short_mscale": 1.25,
            "long_mscale": 1.25,
        },
    },
}
DENSE = {
    **{name: tiny.FAMILIES[name] for name in ("llama", "granite", "mistral", "qwen2")},
    "qwen3": {"head_dim": 32},
    "qwen3_5": {**tiny.LINEAR_ATTENTION, "linear_value_head_dim": 24},
}
VARIANTS = {
    "nemotron_h+latent": {"moe_latent_size": 32},
    "gemma4+dense": {
        "enable_moe_block": False,
        "attention_k_eq_v": False,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
    },
}
"""Changes to a family's settings that give it other kinds of layer."""

# What each family is tested with, and the published models of its type.
FEATURES = {
    "deepseek_v3": ("DeepSeek-V3, R1, Kimi K2", "Latent cache (MLA), YaRN, shared expert"),
    "glm4_moe_lite": ("GLM-4.7-Flash", "Latent cache (MLA), shared expert"),
    "minimax_m2": ("MiniMax-M2, M2.5", "Partial rotary, norm over all heads"),
    "nemotron_h": ("Nemotron-3", "Mamba-2, ungated relu², shared expert, latent experts"),
    "step3p7": ("Step-3.7-Flash", "Sliding window, gated heads, clamps, shared expert"),
    "qwen3_moe": ("Qwen3", "Norm by head"),
    "qwen2_moe": ("Qwen1.5, Qwen2", "Sliding window, gated shared expert"),
    "qwen3_5_moe": ("Qwen3.5, 3.6", "Linear attention, gated attention and shared expert"),
    "qwen3_next": ("Qwen3-Next", "The same, with fused projections"),
    "qwen3_vl_moe": ("Qwen3-VL", "Rotary on several axes"),
    "glm4_moe": ("GLM-4.5 to 4.7", "Partial rotary, biases, shared expert"),
    "dots1": ("dots.llm1", "Norm by head, shared expert"),
    "mixtral": ("Mixtral", "Sliding window"),
    "olmoe": ("OLMoE", "Clipped QKV, norm over all heads"),
    "granitemoe": ("Granite 3", "Multipliers, tied head"),
    "granitemoehybrid": ("Granite 4", "Mamba-2, no rotary, multipliers, shared MLP"),
    "gpt_oss": ("gpt-oss", "Sinks, sliding window, biases, clamps, YaRN"),
    "llama4": ("Llama 4", "Chunked attention, layers without rotary, weights on the inputs"),
    "gemma4": (
        "Gemma 4",
        "Router in the layer, GELU, keys as values, shared KV, inputs by layer, soft cap",
    ),
    "lfm2_moe": ("LFM2", "Short convolutions"),
    "ernie4_5_moe": ("ERNIE 4.5", "Bias on a softmax, interleaved rotary, shared expert"),
    "hunyuan_v1_moe": ("Hunyuan-A13B", "Norm after rotary, shared expert"),
    "phimoe": ("Phi-3.5-MoE", "SparseMixer, layer norm, LongRoPE, biases"),
    "llama": ("Llama 2, 3, SmolLM2", "Biases, YaRN"),
    "granite": ("Granite 3, dense", "Multipliers"),
    "mistral": ("Mistral", "Sliding window"),
    "qwen2": ("Qwen2, 2.5, dense", "Sliding window"),
    "qwen3": ("Qwen3, dense", "Norm by head"),
    "qwen3_5": ("Qwen3.5, dense", "Linear attention, gated attention"),
}
SERVED = {
    "deepseek_v32": "DeepSeek-V3.2",
    "deepseek_v4": "DeepSeek-V4",
    "glm_moe_dsa": "GLM-5",
    "kimi_k25": "Kimi K2.5",
}
QUICK = ("deepseek_v3", "nemotron_h", "qwen3_5_moe", "granitemoe", "gpt_oss", "llama4", "gemma4")
"""The families that differ most. A plain run puts only these through the dearer checks."""
REAL_WEIGHTS = {"granitemoe": "Granite 3.1 1B-A400M", "llama": "SmolLM2-135M"}


NAMES = (*SETTINGS, *VARIANTS, *DENSE)


def params(dense=True):
    """List the families and their variants for pytest, each in the tier that runs it."""

    def marks(name):
        if name in DENSE and name in tiny.FAMILIES:  # most other tests run on these
            return pytest.mark.long
        return () if name in QUICK else pytest.mark.exhaustive

    names = (n for n in NAMES if dense or not (n in DENSE or n.endswith("+dense")))
    return [pytest.param(name, marks=marks(name)) for name in names]


@torch.no_grad()
def model(name, seed=0, **changes):
    """Build the tiny random model of a family or a variant, with these changes to its settings."""
    model_type = name.partition("+")[0]
    settings = {**_SIZES, **(SETTINGS | DENSE)[model_type], **VARIANTS.get(name, {}), **changes}
    hf_model = moe_types.model(model_type, seed, **settings)
    for key, tensor in hf_model.state_dict().items():
        # These are mostly buffers, with more bits than BF16 holds.
        if key.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            mean = float(key.endswith("layer_scalar"))
            tensor.normal_(mean, 0.2, generator=torch.Generator().manual_seed(seed))
    return hf_model


def table():
    """Render the table of families in docs/families.md."""
    titles = (
        "Type",
        "Models",
        "Plan and convert",
        "Engine",
        "Exact mode",
        "Real weights",
        "Tested with",
    )
    rows = [titles, ["---"] * len(titles)]
    for name, settings in (SETTINGS | DENSE).items():
        tensors = planning.meta_model(moe_types.config(name, **_SIZES | settings)).state_dict()
        engine = "Yes; caches only endings" if any(".conv" in key for key in tensors) else "Yes"
        models, features = FEATURES[name]
        real = REAL_WEIGHTS.get(name, "Not tried")
        rows.append((f"`{name}`", models, "Yes", engine, "Yes", real, features))
    for name, models in SERVED.items():
        rows.append(
            (f"`{name}`", models, "Yes", "No", "No", "Not tried", "[A server](#larger-families)")
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
