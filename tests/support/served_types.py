"""Tiny models of the types that only servers run, with widths that FP8's blocks divide.

The heads have their published widths, which servers' kernels require.
"""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import tiny

EXPERTS = 8
TOP_K = 2

_COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "q_lora_rank": 128,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN["original_max_position_embeddings"] = 128
_LATENT = {
    "intermediate_size": 256,
    "num_key_value_heads": 2,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "rope_parameters": YARN,
}
_INDEXER = {"index_n_heads": 4, "index_topk": TOP_K}
_SETTINGS = {
    "deepseek_v32": _LATENT | _INDEXER,
    "glm_moe_dsa": _LATENT | _INDEXER,
    "deepseek_v4": {
        **_INDEXER,
        "num_hidden_layers": 3,
        "layer_types": [
            *("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
        ],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "o_groups": 2,
        "o_lora_rank": 128,
        "hc_sinkhorn_iters": 2,
    },
    "kimi_k25": _LATENT,
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
}
TYPES = tuple(_SETTINGS)


def config(model_type, **changes):
    """Make a tiny configuration. `changes` apply to the language model, even beside a tower."""
    text = copy.deepcopy(_COMMON | _SETTINGS[model_type] | changes)
    if model_type != "kimi_k25":
        return AutoConfig.for_model(model_type, **text)
    outer = {"projection_hidden_size": _TOWER["hidden_size"], "tie_word_embeddings": False}
    return AutoConfig.for_model(model_type, text_config=text, vision_config=dict(_TOWER), **outer)


def model(model_type, seed=0, **changes):
    """Build a tiny model in fp32, with random weights, routing biases and tables of experts."""
    factory = AutoModelForImageTextToText if model_type == "kimi_k25" else AutoModelForCausalLM
    hf_model = factory.from_config(config(model_type, **changes), dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, buffer in hf_model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.copy_(torch.rand(len(buffer), EXPERTS, generator=generator).topk(TOP_K).indices)
        elif name.endswith("correction_bias"):
            buffer.copy_((torch.randn(buffer.shape, generator=generator) / 20).bfloat16())
    return tiny.randomize(hf_model, seed).eval()
