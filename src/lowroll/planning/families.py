"""The architectures that the engine runs. Many more can be planned and converted.

transformers supplies the order of the layers, residuals and multipliers, and `model/` reads most
other things off its modules. docs/families.md says how to add one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from lowroll.errors import LowrollError
from lowroll.kernels import ActivationFunction
from lowroll.planning.multimodal import multimodal_type
from lowroll.routing import Routing

_ROTARY_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Family:
    """The facts about an architecture that its structure does not show.

    Attributes:
        routing: how its MoE blocks choose experts, given its configuration; None if it has none.
        function: the activation function of one of transformers' MLP or experts modules.
        window: the sliding window of one of its attention modules; None for full attention.
        chunk: the size of the aligned runs of positions that it looks within, if it does.
        interleaved_rotary: whether it rotates neighbouring channels, or those half a head apart.
        weight_on_input: whether a routing weight multiplies an expert's input, not its output.
        activation_key: the setting that names the activation function.
        activation: the values of that setting that `function` is right for.
    """

    routing: Callable[[Any], Routing] | None = None
    function: Callable[[Any], ActivationFunction] = lambda module: ActivationFunction()
    window: Callable[[Any], int | None] = lambda module: getattr(module, "sliding_window", None)
    chunk: Callable[[Any], int | None] = lambda module: None
    interleaved_rotary: Callable[[Any], bool] = lambda config: False
    weight_on_input: bool = False
    activation_key: str = "hidden_act"
    activation: tuple[str, ...] = ("silu", "swish")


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


# Each of these reads a fact from one of transformers' modules.


def _clamped_silu(module: Any) -> ActivationFunction:
    limit = module.limit or math.inf
    return ActivationFunction("clamped_silu", limit) if limit < math.inf else ActivationFunction()


def _configured_window(attention: Any) -> int | None:
    return attention.config.sliding_window


def _llama4_chunk(attention: Any) -> int | None:
    chunked = attention.config.layer_types[attention.layer_idx] == "chunked_attention"
    return attention.config.attention_chunk_size if chunked else None


FAMILIES = {
    "deepseek_v3": Family(_deepseek, interleaved_rotary=lambda config: config.rope_interleave),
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
    "glm4_moe": Family(_deepseek),
    "mixtral": Family(_renormalized_softmax, window=_configured_window),
    "olmoe": Family(_softmax),
    "granitemoe": Family(_renormalized_softmax),
    "gpt_oss": Family(
        _renormalized_softmax,
        function=lambda module: ActivationFunction("gpt_oss", module.limit, module.alpha),
    ),
    "llama4": Family(
        _sigmoid, chunk=_llama4_chunk, interleaved_rotary=lambda config: True, weight_on_input=True
    ),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family(window=_configured_window),
    "qwen2": Family(),
    "qwen3": Family(),
}


def family_of(config: PreTrainedConfig) -> Family:
    """Look up a model's family. Refuse, with every reason, a model that would run wrongly."""
    model_type = config.model_type
    if (family := FAMILIES.get(multimodal_type(model_type))) is None:
        raise LowrollError(
            f"Unsupported architecture: the engine does not run {model_type} models. "
            f"It runs {', '.join(FAMILIES)}."
        )
    text_config = config.get_text_config()
    reasons = []
    for key, known in ((family.activation_key, family.activation), ("mamba_hidden_act", ("silu",))):
        if (activation := getattr(text_config, key, known[0])) not in known:
            reasons.append(f"its {key} is {activation}, not {known[0]}")
    # There is one set of rotary parameters, or one for each type of layer.
    rope = getattr(text_config, "rope_parameters", None) or {}
    for parameters in [rope] if "rope_type" in rope else filter(None, rope.values()):
        if (rope_type := parameters["rope_type"]) not in _ROTARY_TYPES:
            reasons.append(f"its rotary type is {rope_type}, not {', '.join(_ROTARY_TYPES)}")
    if getattr(text_config, "moe_latent_size", None):
        reasons.append("its experts work in a latent space")
    if reasons:
        raise LowrollError(f"The engine cannot run this {model_type} model: {'; '.join(reasons)}.")
    return family
