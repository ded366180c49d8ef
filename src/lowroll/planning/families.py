"""The architectures that the engine runs. Any model can be planned; only these are executed.

All of them are stacks of RMS norms, rotary attention with grouped KV heads, and SiLU-gated MLPs or
experts. transformers supplies the rest: residuals, multipliers and the order of the layers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from lowroll.errors import LowrollError
from lowroll.routing import Routing


def _own_window(attention: Any) -> int | None:
    return getattr(attention, "sliding_window", None)


@dataclass(frozen=True)
class Family:
    """What a model's structure does not show.

    Attributes:
        routing: how its MoE blocks choose experts, given its configuration; None if it has none.
        window: how far back a stock attention module looks; None for all the way.
    """

    routing: Callable[[PreTrainedConfig], Routing] | None = None
    window: Callable[[Any], int | None] = _own_window


_FAMILIES = {
    "granitemoe": Family(lambda c: Routing(top_k=c.num_experts_per_tok, renormalize=True)),
    "qwen3_moe": Family(
        lambda c: Routing(top_k=c.num_experts_per_tok, renormalize=c.norm_topk_prob)
    ),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family(window=lambda attention: attention.config.sliding_window),
    "qwen2": Family(),
    "qwen3": Family(),
}


def family_of(config: PreTrainedConfig) -> Family:
    """The model's family. Refuses, with every reason, a model that the engine would run wrongly."""
    if config.model_type not in _FAMILIES:
        raise LowrollError(
            f"Unsupported architecture: the engine does not run {config.model_type} models. "
            f"It runs {', '.join(_FAMILIES)}."
        )
    reasons = []
    if config.hidden_act not in ("silu", "swish"):
        reasons.append(f"its activation is {config.hidden_act}, not silu")
    if getattr(config, "mlp_bias", False):
        reasons.append("its MLPs have biases")
    if (rope := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3", "yarn"):
        reasons.append(f"its rotary type is {rope}, not default, linear, llama3 or yarn")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        reasons.append("it rotates only part of each head")
    if config.num_attention_heads % config.num_key_value_heads:
        reasons.append("its KV heads do not divide its attention heads")
    if reasons:
        raise LowrollError(
            f"The engine cannot run this {config.model_type} model: {'; '.join(reasons)}."
        )
    return _FAMILIES[config.model_type]
