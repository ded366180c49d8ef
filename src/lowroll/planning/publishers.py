"""The places where publishers' files differ from what transformers reads or would write."""

import re
from typing import Any

from transformers import PreTrainedConfig

from lowroll.errors import LowrollError

# These types name remote code, which defines an architecture that transformers has.
_MODEL_TYPE_ALIASES = {"kimi_k2": "deepseek_v3"}

# transformers ignores these settings of Kimi K2.5's tower, and takes the released sizes.
_KIMI_TOWER_SETTINGS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "init_pos_emb_time": "pos_emb_time",
}

# Servers follow these settings, while transformers computes with the released models' values.
_FIXED_SETTINGS: dict[str, dict[str, object]] = {
    "deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    "minimax_m2": {"scoring_func": "sigmoid"},
    "step3p7": {"moe_router_activation": "sigmoid", "norm_expert_weight": True},
}

# transformers saves a model by undoing the renamings with which it loads one. For these types,
# that gives names that no published file has and no server reads. These substitutions mend them.
_NAME_CORRECTIONS = {
    "deepseek_v4": (
        (r"^model\.", ""),
        (r"^embed_tokens\b", "embed"),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
    "kimi_k25": (
        (r"^language_model\.(model\.blocks|layers)\.", "language_model.model.layers."),
        (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
        (r"^model\.(?=mm_projector\.pre_norm\.)", ""),
    ),
}

TRANSPOSED_EXPERTS = ("qwen3_vl_moe",)
"""The types whose stacks of experts are published, and read by servers, as [E, K, N].

transformers tells by their shape which way they lie, and saves them as it holds them, [E, N, K].
"""


def published_name(model_type: str, name: str) -> str:
    """Give a tensor or module its publisher's name, given that or the one transformers saves."""
    for pattern, replacement in _NAME_CORRECTIONS.get(model_type, ()):
        name = re.sub(pattern, replacement, name)
    return name


def check_fixed_settings(config: PreTrainedConfig) -> None:
    """Refuse to run a model that declares something which transformers would silently ignore."""
    for key, fixed in _FIXED_SETTINGS.get(config.model_type, {}).items():
        if (value := getattr(config.get_text_config(), key, fixed)) != fixed:
            raise LowrollError(
                f"The model's {key} is {value!r}, but transformers, which the engine follows, "
                f"defines {config.model_type} only with {fixed!r}. Serve it with vLLM or SGLang."
            )


def restate_config(values: dict[str, Any]) -> dict[str, Any]:
    """Restate the contents of a config.json, so that transformers reads all that they declare."""
    model_type = values.get("model_type")
    if isinstance(model_type, str) and model_type in _MODEL_TYPE_ALIASES:
        return values | {"model_type": _MODEL_TYPE_ALIASES[model_type]}
    if model_type == "step3p7" and "text_config" not in values and "hidden_size" in values:
        # Of a flat configuration, transformers would build the default model.
        outer = ("model_type", "architectures", "quantization_config", "vision_config")
        text = {key: value for key, value in values.items() if key not in outer}
        return {key: values[key] for key in outer if key in values} | {"text_config": text}
    if model_type == "kimi_k25" and isinstance(tower := values.get("vision_config"), dict):
        sizes = {new: tower[old] for old, new in _KIMI_TOWER_SETTINGS.items() if old in tower}
        width = tower.get("mm_hidden_size")
        projector = {"projection_hidden_size": width} if width else {}
        return projector | values | {"vision_config": sizes | tower}
    return values
