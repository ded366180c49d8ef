"""The sizes of four large models, as far as they differ from transformers' defaults."""

from transformers import AutoConfig, PreTrainedConfig

_MODELS: dict[str, tuple[str, dict[str, object]]] = {
    "DeepSeek-R1": ("deepseek_v3", {}),
    "MiniMax-M2.5": ("minimax_m2", {}),
    "Nemotron-3-Nano": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
            "hidden_size": 2688,
            "num_key_value_heads": 2,
            "mamba_num_heads": 64,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "routed_scaling_factor": 2.5,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
        },
    ),
    "Step-3.7-Flash": ("step3p7", {"text_config": {"moe_router_scaling_factor": 3.0}}),
}
NAMES = tuple(_MODELS)


def config(name: str) -> PreTrainedConfig:
    model_type, sizes = _MODELS[name]
    return AutoConfig.for_model(model_type, **sizes)
