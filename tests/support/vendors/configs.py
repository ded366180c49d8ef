"""Reading a published configuration, and shrinking it with its keys and lists of modules intact."""

import json
import re

_SIZES = {
    "vocab_size": 256,
    "max_position_embeddings": 512,
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 192,
    "share_expert_dim": 128,
    "moe_latent_size": 128,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "moe_top_k"), 2),
    "n_group": 2,
    "topk_group": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_attention_groups": 2,
    "sliding_window": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    "index_n_heads": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "mamba_num_heads": 4,
    "n_groups": 2,
    "ssm_state_size": 64,
    "first_k_dense_replace": 1,
    "num_hash_layers": 1,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 2),
}
"""The most that each setting may be. Heads keep their widths."""
_TOWER_SIZES = {
    **dict.fromkeys(("hidden_size", "vt_hidden_size", "mm_hidden_size", "width"), 48),
    **dict.fromkeys(("intermediate_size", "vt_intermediate_size"), 40),
    **dict.fromkeys(("depth", "vt_num_hidden_layers", "layers"), 1),
    **dict.fromkeys(("num_heads", "vt_num_attention_heads", "heads"), 2),
    **dict.fromkeys(("out_hidden_size", "text_hidden_size"), _SIZES["hidden_size"]),
    **dict.fromkeys(("init_pos_emb_height", "init_pos_emb_width", "num_position_embeddings"), 4),
    "image_size": 56,
}
_PER_LAYER = (
    *("layer_types", "attn_type_list", "compress_ratios", "hybrid_override_pattern"),
    *("rope_theta", "partial_rotary_factors", "swiglu_limits", "swiglu_limits_shared"),
)
_LAYER = re.compile(r"(?<!mtp\.)(?<![^.])layers\.(\d+)")


def read(folder):
    """Read config.json and any hf_quant_config.json, by file name."""
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*.json")}
    config = files["config.json"]
    if config["model_type"] == "step3p7":
        files["config.json"] = _step_as_published(config)
    quantization = files.get("hf_quant_config.json", {}).get("quantization")
    if quantization and "exclude_modules" not in quantization:
        # The copies of Nemotron-3-Super's are trimmed, so what they lack is assumed.
        files["hf_quant_config.json"]["producer"] = {"name": "modelopt"}
        quantization["exclude_modules"] = ["lm_head", "*latent_proj", "mtp*"]
        quantization["group_size"] = 16
    return files


def _step_as_published(flat):
    """Restate a summary of Step-3.7's configuration in the publisher's keys, as vLLM reads them."""
    layers, drafts = flat["num_hidden_layers"], flat["num_nextn_predict_layers"]
    kinds = flat["layer_types"] + ["sliding_attention"] * drafts
    is_full = [kind == "full_attention" for kind in kinds]
    renamed = {
        "num_key_value_heads": "num_attention_groups",
        "num_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_top_k",
        "scoring_func": "moe_router_activation",
    }
    dropped = ("quantization_config", "first_k_dense_replace", "n_shared_experts")
    text = {renamed.get(key, key): value for key, value in flat.items() if key not in dropped}
    text |= {
        "architectures": ["Step3p5ForCausalLM"],
        "model_type": "step3p5",
        "layer_types": kinds,
        "moe_layers_enum": ",".join(map(str, range(flat["first_k_dense_replace"], layers))),
        "rope_theta": [5e6 if full else 1e4 for full in is_full],
        "partial_rotary_factors": [0.5 if full else 1.0 for full in is_full],
        "swiglu_limits": [7.0 * (index in (43, 44)) for index in range(len(kinds))],
        "swiglu_limits_shared": [16.0 * (index == 44) for index in range(len(kinds))],
        "use_head_wise_attn_gate": True,
        "attention_other_setting": {
            "attention_type": "sliding_attention",
            "num_attention_heads": 96,
            "num_attention_groups": 8,
            "head_dim": 128,
        },
    }
    tower = {"width": 1536, "layers": 47, "heads": 16, "image_size": 728, "patch_size": 14}
    config = {
        "architectures": ["Step3p7ForConditionalGeneration"],
        "model_type": "step3p7",
        "text_config": text,
        "vision_config": {"model_type": "perception_encoder", **tower},
    }
    if "quantization_config" in flat:  # Only the routed experts are quantized.
        kept = [f"self_attn.{letter}_proj" for letter in "qkvog"] + ["moe.gate"]
        kept += [f"{m}.{p}_proj" for m in ("mlp", "share_expert") for p in ("gate", "up", "down")]
        names = [f"model.layers.{index}.{name}" for index in range(len(kinds)) for name in kept]
        listed = {"modules_to_not_convert": ["lm_head", *names]}
        config["quantization_config"] = flat["quantization_config"] | listed
    return config


def shrink(files, layers):
    """Keep these layers and any prediction layers, with fewer and smaller experts and heads."""
    config = files["config.json"]
    text = config.get("text_config", config)
    total = text["num_hidden_layers"]
    kept = [*layers, *range(total, total + text.get("num_nextn_predict_layers", 0))]
    files = _renumber(files, kept)
    config = files["config.json"]
    text = config.get("text_config", config)

    for section in (config, text):
        _cap(section, _SIZES)
    _cap(text.get("attention_other_setting", {}), _SIZES | {"num_attention_heads": 4})
    _cap(config.get("vision_config", {}), _TOWER_SIZES)
    text["num_hidden_layers"] = len(layers)
    for key in _PER_LAYER:
        if isinstance(each := text.get(key), list | str):
            values = [each[index] for index in kept if index < len(each)]
            text[key] = values if isinstance(each, list) else "".join(values)
    if sparse := text.get("moe_layers_enum"):
        numbers = (new for new, old in enumerate(kept) if str(old) in sparse.split(","))
        text["moe_layers_enum"] = ",".join(map(str, numbers))
    return files


def _cap(section, sizes):
    for key in section.keys() & sizes.keys():
        if isinstance(section[key], list):
            section[key] = [min(value, sizes[key]) for value in section[key]]
        elif section[key] is not None:
            section[key] = min(section[key], sizes[key])


def _renumber(value, kept):
    """Give the kept layers their new numbers in every name, and drop the names of the others."""

    def is_kept(item):
        layer = _LAYER.search(item) if isinstance(item, str) else None
        return layer is None or int(layer[1]) in kept

    if isinstance(value, dict):
        return {_renumber(k, kept): _renumber(v, kept) for k, v in value.items() if is_kept(k)}
    if isinstance(value, list):
        return [_renumber(item, kept) for item in value if is_kept(item)]
    if isinstance(value, str):
        return _LAYER.sub(lambda layer: f"layers.{kept.index(int(layer[1]))}", value)
    return value
