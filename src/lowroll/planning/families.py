"""The architectures that the engine runs, and those that it leaves to a server.

Many more can be planned and converted. transformers supplies the order of the layers, residuals and
multipliers, and `model/` reads most other things off its modules. docs/families.md says how to add
one.
"""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from lowroll.errors import LowrollError
from lowroll.kernels import ActivationFunction
from lowroll.planning.multimodal import multimodal_type
from lowroll.routing import Routing

# With these, a position's angles do not depend on the length of its sequence.
_ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class Family:
    """The facts about an architecture that its structure does not show.

    Attributes:
        routing: how its MoE blocks choose experts, given its configuration; None if it has none.
        function: the activation function of one of transformers' MLP or experts modules.
        window: the sliding window of one of its attention modules; None for full attention.
        chunk: the size of the aligned runs of positions that it looks within, if it does.
        interleaved_rotary: whether it rotates neighbouring channels, or those half a head apart.
        norm_after_rotary: whether queries and keys are normalized after their rotation.
        rotary_types: the rotary types that transformers computes by position alone for it.
        weight_on_input: whether a routing weight multiplies an expert's input, not its output.
        activation_key: the setting that names the activation function.
        activation: the values of that setting that `function` is right for.
        left_to_servers: why the engine does not run it, if it does not.
    """

    routing: Callable[[Any], Routing] | None = None
    function: Callable[[Any], ActivationFunction] = lambda module: ActivationFunction()
    window: Callable[[Any], int | None] = lambda module: getattr(module, "sliding_window", None)
    chunk: Callable[[Any], int | None] = lambda module: None
    interleaved_rotary: Callable[[Any], bool] = lambda config: False
    norm_after_rotary: bool = False
    rotary_types: tuple[str, ...] = _ROTARY_TYPES
    weight_on_input: bool = False
    activation_key: str = "hidden_act"
    activation: tuple[str, ...] = ("silu", "swish")
    left_to_servers: str | None = None


# Each of these reads a family's routing from its configuration.


def _softmax(config: Any) -> Routing:
    renormalize = getattr(config, "norm_topk_prob", True)
    return Routing(top_k=config.num_experts_per_tok, renormalize=renormalize)


def _renormalized_softmax(config: Any) -> Routing:
    return Routing(top_k=config.num_experts_per_tok, renormalize=True)


def _sigmoid(config: Any, **options: Any) -> Routing:
    return Routing(scoring="sigmoid", top_k=config.num_experts_per_tok, **options)


def _deepseek(config: Any) -> Routing:
    return _sigmoid(
        config,
        bias_space="score",
        renormalize=config.norm_topk_prob,
        num_groups=config.n_group,
        topk_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )


def _minimax(config: Any, scale: float = 1.0) -> Routing:
    return _sigmoid(config, bias_space="score", renormalize=True, scale=scale)


def _deepseek_v4(config: Any) -> Routing:
    routing = _minimax(config, config.routed_scaling_factor)
    return replace(routing, scoring=config.scoring_func)


def _lfm2(config: Any) -> Routing:
    return _sigmoid(
        config,
        bias_space="score" if config.use_expert_bias else None,
        renormalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )


def _ernie(config: Any) -> Routing:
    return Routing(top_k=config.num_experts_per_tok, renormalize=True, bias_space="score")


def _gemma(config: Any) -> Routing:
    return Routing(top_k=config.top_k_experts, renormalize=True)


def _hunyuan(config: Any) -> Routing:
    top_k, *others = (
        set(config.moe_topk) if isinstance(config.moe_topk, list) else [config.moe_topk]
    )
    if others:
        raise LowrollError(f"Every layer must choose as many experts, not {config.moe_topk}.")
    return Routing(top_k=top_k, renormalize=True)


def _sparsemixer(config: Any) -> Routing:
    # transformers chooses two experts, whatever the configuration says.
    return Routing(top_k=2, scoring="sparsemixer", jitter=config.router_jitter_noise)


# Each of these reads a fact from one of transformers' modules.


def _clamped_silu(module: Any) -> ActivationFunction:
    limit = module.limit or math.inf
    return ActivationFunction("clamped_silu", limit) if limit < math.inf else ActivationFunction()


def _configured_window(attention: Any) -> int | None:
    return attention.config.sliding_window


def _llama4_chunk(attention: Any) -> int | None:
    chunked = attention.config.layer_types[attention.layer_idx] == "chunked_attention"
    return attention.config.attention_chunk_size if chunked else None


_DEEPSEEK = Family(_deepseek, interleaved_rotary=lambda config: config.rope_interleave)
_INDEXER = "it has no sparse-attention indexer"

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "minimax_m2": Family(_minimax),
    "nemotron_h": Family(
        _deepseek,
        function=lambda module: ActivationFunction("relu2"),
        activation_key="mlp_hidden_act",
        activation=("relu2",),
    ),
    "step3p7": Family(lambda c: _minimax(c, c.moe_router_scaling_factor), function=_clamped_silu),
    "qwen3_moe": Family(_softmax),
    "qwen2_moe": Family(_softmax),
    "qwen3_5_moe": Family(_renormalized_softmax),
    "qwen3_next": Family(_softmax),
    "qwen3_vl_moe": Family(_renormalized_softmax),
    "glm4_moe": Family(_deepseek),
    "dots1": Family(_deepseek),
    "mixtral": Family(_renormalized_softmax, window=_configured_window),
    "olmoe": Family(_softmax),
    "granitemoe": Family(_renormalized_softmax),
    "granitemoehybrid": Family(_renormalized_softmax),
    "gpt_oss": Family(
        _renormalized_softmax,
        function=lambda module: ActivationFunction("gpt_oss", module.limit, module.alpha),
    ),
    "llama4": Family(
        _sigmoid,
        chunk=_llama4_chunk,
        interleaved_rotary=lambda config: True,
        norm_after_rotary=True,
        weight_on_input=True,
    ),
    "gemma4": Family(
        _gemma,
        function=lambda module: ActivationFunction("gelu_tanh"),
        activation_key="hidden_activation",
        activation=("gelu_pytorch_tanh",),
    ),
    "lfm2_moe": Family(_lfm2),
    "ernie4_5_moe": Family(_ernie, interleaved_rotary=lambda config: True),
    # Hunyuan's `dynamic` only raises the base, once and for all positions.
    "hunyuan_v1_moe": Family(
        _hunyuan, norm_after_rotary=True, rotary_types=(*_ROTARY_TYPES, "dynamic")
    ),
    # transformers gives Phi-MoE LongRoPE's short factors at every length.
    "phimoe": Family(_sparsemixer, window=_configured_window, rotary_types=("default", "longrope")),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family(window=_configured_window),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_5": Family(),
}

SERVED_FAMILIES = {
    "deepseek_v32": Family(_deepseek, left_to_servers=_INDEXER),
    "glm_moe_dsa": Family(_deepseek, left_to_servers=_INDEXER),
    "deepseek_v4": Family(
        _deepseek_v4,
        # Servers call this silu too, and take its limit as an option.
        function=lambda module: ActivationFunction("silu", module.limit),
        left_to_servers=f"{_INDEXER}, compressed attention or hyper-connections",
    ),
    "kimi_k25": Family(_deepseek, left_to_servers="they need many GPUs, and it runs on one device"),
}
"""The families whose routing is known, though only vLLM or SGLang runs them."""


def known_family(config: PreTrainedConfig) -> Family:
    """Look up a model's family, even one that is left to servers."""
    model_type = config.model_type
    if (family := (FAMILIES | SERVED_FAMILIES).get(multimodal_type(model_type))) is None:
        raise LowrollError(
            f"Unsupported architecture: the engine does not run {model_type} models. "
            f"It runs {', '.join(FAMILIES)}."
        )
    return family


def family_of(config: PreTrainedConfig) -> Family:
    """Look up a model's family. Refuse, with every reason, a model that would run wrongly."""
    model_type = config.model_type
    family = known_family(config)
    if family.left_to_servers:
        model = shlex.quote(config.name_or_path or "MODEL")
        raise LowrollError(
            f"Unsupported architecture: the engine does not run {model_type} models, as "
            f"{family.left_to_servers}. Start `vllm serve {model} --tensor-parallel-size 8`, and "
            f"use lowroll.connect. `lowroll plan {model} --target vllm --tp 8` prints the whole "
            "command for RL."
        )
    text_config = config.get_text_config()
    reasons = []
    for key, known in ((family.activation_key, family.activation), ("mamba_hidden_act", ("silu",))):
        if (activation := getattr(text_config, key, known[0])) not in known:
            reasons.append(f"its {key} is {activation}, not {known[0]}")
    # There is one set of rotary parameters, or one for each type of layer.
    rope = getattr(text_config, "rope_parameters", None) or {}
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if (rope_type := parameters["rope_type"]) not in family.rotary_types:
            reasons.append(f"its rotary type is {rope_type}, not {', '.join(family.rotary_types)}")
        if parameters.get("short_mscale") != parameters.get("long_mscale"):
            reasons.append("its rotary scale changes with the length of a sequence")
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        reasons.append("its attention is not causal")
    if reasons:
        raise LowrollError(f"The engine cannot run this {model_type} model: {'; '.join(reasons)}.")
    return family
