"""Tiny configurations of MoE types, whether or not the engine runs them.

Each has two layers, the last with experts, and the same sizes under its own names for them.
"""

import copy

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import tiny

HIDDEN = 48
INNER = 40
EXPERTS = 4
TOP_K = 2

_COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
    "pad_token_id": 0,
}
_LOCAL = {"num_local_experts": EXPERTS}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": INNER}
_ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INNER}
_GROUPED = {**_ROUTED, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 64}
_LATENT = {
    **_GROUPED,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_QWEN_HYBRID = {**_QWEN, **tiny.LINEAR_ATTENTION, "shared_expert_intermediate_size": 56}

_ALL = {
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT,
    "minimax_m2": {**_LOCAL, "head_dim": 16},
    "nemotron_h": {
        **_ROUTED,
        "hybrid_override_pattern": "ME",
        "moe_shared_expert_intermediate_size": 56,
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 8,
    },
    "step3p7": {**_ROUTED, "moe_layers_enum": "1", "share_expert_dim": 56, "head_dim": 16},
    "qwen3_moe": _QWEN,
    "qwen2_moe": {**_QWEN, "shared_expert_intermediate_size": 56},
    "qwen3_5_moe": _QWEN_HYBRID,
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_vl_moe": {**_QWEN, "head_dim": 16},
    "glm4_moe": {**_GROUPED, "head_dim": 16},
    "dots1": {**_GROUPED, "n_shared_experts": 1},
    "mixtral": _LOCAL,
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {**_LOCAL, "tie_word_embeddings": True},
    "granitemoehybrid": {
        **_LOCAL,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 56,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "gpt_oss": {**_LOCAL, "head_dim": 16},
    "llama4": {**_LOCAL, "head_dim": 16, "intermediate_size_mlp": 56},
    "gemma4": {
        **_QWEN,
        "enable_moe_block": True,
        "top_k_experts": TOP_K,
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 16,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
    },
    "lfm2_moe": {**_QWEN, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "ernie4_5_moe": {"moe_num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "hunyuan_v1_moe": {"num_experts": EXPERTS, "head_dim": 16},
    "phimoe": _LOCAL,
}
OVERRIDES = {name: values for name, values in _ALL.items() if name in transformers.CONFIG_MAPPING}
"""The language model's settings, for the types that this release of transformers has."""

_QWEN_TOWER = {
    **_TOWER,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": HIDDEN,
    "num_position_embeddings": 16,
}
_VISION = {
    "step3p7": {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56},
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "qwen3_vl_moe": {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
    "gemma4": {
        **_TOWER,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "position_embedding_size": 16,
    },
    "llama4": {
        **_TOWER,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "projector_input_dim": 32,
        "projector_output_dim": 32,
        "vision_output_dim": 32,
    },
}


def config(model_type, **changes):
    """Make a tiny configuration. `changes` apply to the language model, even beside a tower."""
    text = copy.deepcopy({**_COMMON, **OVERRIDES.get(model_type, {}), **changes})
    if model_type in _VISION:
        vision = dict(_VISION[model_type])
        return AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return AutoConfig.for_model(model_type, **text)


def model(model_type, seed=0, **changes):
    """Build a tiny transformers model in fp32, whose weights BF16 holds exactly."""
    factory = AutoModelForImageTextToText if model_type in _VISION else AutoModelForCausalLM
    hf_model = factory.from_config(config(model_type, **changes), dtype=torch.float32)
    return tiny.randomize(hf_model, seed).eval()
