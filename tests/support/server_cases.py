"""Tiny models of many families at widths that servers take, for real vLLM and SGLang to load.

Every kind of layer occurs twice. The first is kept, so that a server must find it in the ignore
list under its own name for it, and the second is in block FP8.
"""

import json
from unittest import mock

import served_types
import torch
from safetensors.torch import save_file

from lowroll import Rollout, score
from lowroll.checkpoint.writer.layout import Layout
from lowroll.remote.external import buckets

import folders
import moe_types
import tiny

IDS = [(7 * i * i + 3) % 250 for i in range(48)]
_ARCHITECTURES = {"kimi_k25": "KimiK25ForConditionalGeneration", "phimoe": "PhiMoEForCausalLM"}
_SIZES = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 64}
_EXPERTS = {"moe_intermediate_size": 128}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN_HYBRID = _EXPERTS | _DELTA_NET | {"shared_expert_intermediate_size": 128}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
_GEMMA_HEADS = {"global_head_dim": 64, "num_global_key_value_heads": 2}
FIRST_HALF = ["layers.[01]"]
# The settings of each family, and what is kept. The plugin's experts are SwiGLU only.
FAMILIES = {
    "qwen3_next": (_QWEN_HYBRID, [*FIRST_HALF, "in_proj_ba"]),
    "qwen3_5_text": (_DELTA_NET, [*FIRST_HALF, "in_proj_[ab]"]),
    "qwen3_vl_moe": (
        {"moe_intermediate_size": 384}
        | {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
        | {"norm_topk_prob": True, "tie_word_embeddings": False},
        FIRST_HALF,
    ),
    "glm4_moe_lite": (
        _EXPERTS | _LATENT,
        [*FIRST_HALF, "kv_b_proj"],
    ),
    "gemma4": (
        _EXPERTS | _GEMMA_HEADS | {"layer_types": ["sliding_attention", "full_attention"] * 2},
        [*FIRST_HALF, "experts"],
    ),
    "nemotron_h": (
        _EXPERTS
        | {"hybrid_override_pattern": "M*EM*E", "num_hidden_layers": 6, "moe_latent_size": 128}
        | {"moe_shared_expert_intermediate_size": 128, "ssm_state_size": 64}
        | {"mamba_num_heads": 4, "mamba_head_dim": 64},
        ["layers.[012]", "in_proj"],
    ),
    "granitemoehybrid": (
        {"layer_types": ["mamba", "attention"] * 2, "shared_intermediate_size": 128}
        | {"mamba_n_heads": 8, "mamba_d_state": 128},
        [*FIRST_HALF, "in_proj"],
    ),
    "lfm2_moe": (
        _EXPERTS
        | {"layer_types": ["conv", "full_attention"] * 3, "num_hidden_layers": 6}
        | {"num_dense_layers": 2},
        ["layers.[023]"],
    ),
    "ernie4_5_moe": (_EXPERTS, FIRST_HALF),
    "hunyuan_v1_moe": ({}, FIRST_HALF),
    "phimoe": ({"attention_bias": True, "lm_head_bias": True}, FIRST_HALF),
    "dots1": (_EXPERTS, FIRST_HALF),
    "deepseek_v32": ({"num_hidden_layers": 3}, FIRST_HALF),
    "glm_moe_dsa": ({"num_hidden_layers": 3}, FIRST_HALF),
    "deepseek_v4": ({}, ["layers.0.attn.w[qk]*", "layers.0.attn.wo_b", "layers.0.ffn"]),
    "kimi_k25": ({"num_hidden_layers": 3}, [*FIRST_HALF, "kv_b_proj"]),
}


def policy(model_type, seed=0):
    settings, _ = FAMILIES[model_type]
    if model_type in served_types.TYPES:
        return served_types.model(model_type, seed, **settings)
    hf_model = moe_types.model(model_type, seed, **_SIZES | settings)
    for name, tensor in hf_model.state_dict().items():
        if ".moe_statics." in name:  # On a CPU, vLLM's experts for ERNIE differ if it has a bias.
            tensor.zero_()
    return hf_model


def _as_published(config):
    """Restate what transformers saved under the keys that publishers write and servers read."""
    model_type = config["model_type"]
    text = config.get("text_config", config)
    config["architectures"] = [_ARCHITECTURES.get(model_type, config["architectures"][0])]
    if model_type == "deepseek_v4":
        rates = config.pop("compress_rates")
        config["compress_ratios"] = [rates.get(kind, 0) for kind in config.pop("layer_types")]
        config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
        config |= {"topk_method": "noaux_tc", "rope_scaling": served_types.YARN}
        del config["rope_parameters"]
    if model_type == "gemma4":
        text.pop("per_layer_config", None)
        text |= _GEMMA_HEADS
    if model_type == "kimi_k25":
        text["architectures"] = ["DeepseekV3ForCausalLM"]
        tower = config["vision_config"]
        sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
        tower |= {f"vt_{key}": tower[key] for key in sizes}
        tower |= {"mm_hidden_size": tower["hidden_size"], "text_hidden_size": text["hidden_size"]}
    if model_type == "qwen3_next":
        config["full_attention_interval"] = 2
    if model_type == "hunyuan_v1_moe":
        config |= {"moe_intermediate_size": 128, "num_shared_expert": 1}
        config |= {"use_mixed_mlp_moe": True, "use_qk_norm": True}


def convert(model_type, root, seed=0, format="fp8_block", keep=None):
    """Write a family's checkpoint, and return its folder."""
    keep = keep or FAMILIES[model_type][1]
    source = tiny.save(policy(model_type, seed), root / f"{model_type}-{seed}-source")
    folders.edit_json(source / "config.json", _as_published)
    return folders.convert(source, root / f"{model_type}-{seed}", format, keep=keep)


def write_buckets(folder, hf_model):
    """Store a policy's update of a checkpoint in the smallest buckets. Return its tensors."""
    layout = Layout.load(folder)
    tensors = dict(layout.tensors(layout.quantize(hf_model.state_dict().items())))
    (folder / "buckets").mkdir()
    with mock.patch.object(buckets, "BUCKET_BYTES", 1):
        filled = buckets.fill_buckets(tensors.items(), layout.headers, torch.device("cpu"), 1)
        for index, bucket in enumerate(filled):
            own = {name: tensors[name].clone() for name in bucket.names}
            save_file(own, folder / f"buckets/{index:04}")
    return tensors


@torch.no_grad()
def decoded_logprobs(model_type, folder, seed):
    """Score `IDS` in transformers, on the matrices that a checkpoint's codes stand for."""
    hf_model = policy(model_type, seed)
    hf_model.load_state_dict(folders.matrices(folder), strict=False)
    return score(hf_model, [Rollout(prompt_ids=IDS[:1], token_ids=IDS[1:], logprobs=None)])[0]


def result_for(folder):
    """Read what a peer's program found for a checkpoint."""
    result = json.loads(folder.with_suffix(".json").read_text())
    assert "error" not in result, result["error"]
    return result
