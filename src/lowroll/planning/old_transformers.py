"""The architectures that can be planned on the older transformers that verl pins.

An older release defines some models with other tensors, names or types, and its plan for those
would differ in silence. So a type is listed here only if a test shows its plan to be the same.
"""

import torch
import transformers
from packaging.version import Version
from transformers import PreTrainedModel

from lowroll.errors import LowrollError

OLDEST = (5, 9)
OLDEST_FOR_ANY_MODEL = (5, 19)

_DENSE = (
    *("gemma2", "gemma3", "gemma3_text", "glm4", "granite", "llama", "mistral", "olmo2", "olmo3"),
    *("phi3", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "smollm3"),
)
_MOE = (
    *("ernie4_5_moe", "gemma4", "gemma4_text", "gpt_oss", "llama4", "llama4_text", "minimax_m2"),
    *("mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_moe"),
    *("qwen3_next", "qwen3_vl_moe"),
)
_FP32_ROUTERS = ("deepseek_v2", "deepseek_v3", "exaone_moe", "glm4_moe", "glm4_moe_lite")
"""The types whose routers later releases hold in fp32, whatever the model's own type."""
_ROUTER_TENSORS = (".mlp.gate.weight", ".mlp.gate.e_score_correction_bias")
MODEL_TYPES = tuple(sorted((*_DENSE, *_MOE, *_FP32_ROUTERS)))


def _release() -> tuple[int, ...]:
    return Version(transformers.__version__).release[:2]


def is_old() -> bool:
    """Say whether the installed transformers is one on which only some types are planned."""
    return _release() < OLDEST_FOR_ANY_MODEL


def check_model_type(model_type: str) -> None:
    """Refuse an architecture whose plan here is not known to equal that on the newest release."""
    installed = transformers.__version__
    if _release() < OLDEST:
        raise LowrollError(f"lowroll needs transformers 5.9 or later, not {installed}.")
    if is_old() and model_type not in MODEL_TYPES:
        raise LowrollError(
            f"A {model_type} model needs transformers 5.19 or later, as its plan on {installed} "
            f"may differ. This release plans {', '.join(MODEL_TYPES)}. Beside verl, a file that "
            "`lowroll layout` wrote elsewhere also works."
        )


def widen_routers(hf_model: PreTrainedModel) -> None:
    """Give the routers of a model on the meta device the type that later releases give them."""
    if is_old() and hf_model.config.model_type in _FP32_ROUTERS:
        for name, tensor in hf_model.state_dict(keep_vars=True).items():
            if name.endswith(_ROUTER_TENSORS):
                tensor.data = tensor.data.to(torch.float32)
