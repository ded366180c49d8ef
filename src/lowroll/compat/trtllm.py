"""The MoE blocks that vLLM's `flashinfer_trtllm` backend takes. Read from the sources, not run."""

from lowroll.kernels import MoeRequirements, Requirements, Supports, Verdict
from lowroll.routing import RoutingMethod as Method

VERSIONS = "vLLM 0.32.0 with FlashInfer 0.7.8, on SM10x GPUs"

_ACTIVATIONS = {
    "bf16": ["none"],
    "fp8_block": ["dynamic"],
    "fp8_block_ue8m0": ["dynamic"],
    "fp8_tensor": ["static"],
    "nvfp4": ["static", "dynamic"],
    "mxfp4": ["none"],
    "mxfp8": ["dynamic"],
    "int4": ["none"],
}
_MXFP4_METHODS = (Method.Renormalize, Method.DeepSeekV3, Method.RenormalizeNaive)
_BLOCK_METHODS = (*_MXFP4_METHODS, Method.SigmoidRenorm, Method.MiniMax2, Method.Sigmoid)
_ALL_METHODS = sorted([*_BLOCK_METHODS, Method.Llama4])
_METHODS = {**dict.fromkeys(("bf16", "fp8_tensor", "nvfp4"), _ALL_METHODS), "mxfp4": _MXFP4_METHODS}
_METHODS["int4"] = sorted([*_MXFP4_METHODS, Method.Llama4])
_ALL_FUNCTIONS = ("silu", "relu2", "clamped_silu", "gpt_oss")
_FUNCTIONS = {
    **dict.fromkeys(("bf16", "fp8_tensor"), ("silu", "relu2")),
    **dict.fromkeys(("mxfp4", "int4"), ("silu", "gpt_oss")),
}
# The most experts and the largest top-k, by routing method.
_LIMITS = {
    Method.Renormalize: (2048, 32),
    Method.DeepSeekV3: (1024, 22),
    Method.Llama4: (128, 1),
    Method.RenormalizeNaive: (2048, 32),
    Method.MiniMax2: (1024, 32),
}


def judge(requirements: Requirements) -> Verdict:
    """Judge whether the backend runs a model's experts, and whether it can route them too.

    vLLM first tries the kernel that routes inside, and then one that is handed the chosen experts.
    """
    reasons = [] if requirements.moes else ["it runs experts, and the model has none"]
    routing_reasons = []
    for moe in requirements.moes:
        format = moe.precisions[0].format
        max_experts, max_top_k = _LIMITS.get(moe.routing.method, (256, 8))
        supports = Supports(
            formats=_ACTIVATIONS,
            functions=_FUNCTIONS.get(format, _ALL_FUNCTIONS),
            biases=format != "int4",
            routing_methods=list(_METHODS.get(format, _BLOCK_METHODS)),
            max_experts=max_experts,
            max_top_k=max_top_k,
        )
        reasons += supports.against_experts(moe)
        against_routing = supports.against_routing(moe) + _against_deepseek_routing(moe, format)
        if format in ("fp8_tensor", "int4"):  # These have no kernel that is handed the experts.
            reasons += against_routing
        else:
            routing_reasons += against_routing
    distinct = (tuple(dict.fromkeys(each)) for each in (reasons, routing_reasons))
    return Verdict("flashinfer_trtllm", *distinct)


def _against_deepseek_routing(moe: MoeRequirements, format: str) -> list[str]:
    """List the limits of the DeepSeekV3 routing kernel that a block exceeds."""
    routing = moe.routing
    if routing.method is not Method.DeepSeekV3:
        return []
    reasons = []
    if routing.num_groups > 1:
        size = moe.experts // routing.num_groups
        if routing.num_groups > 8 or routing.topk_groups > 4 or size > 32 or moe.experts % 4:
            reasons.append(
                "its grouped routing keeps at most 4 of 8 groups of 32, out of a multiple of 4 "
                f"experts, not {routing.topk_groups} of {routing.num_groups} groups of {size}"
            )
    if format.startswith("fp8_block") and moe.experts <= 384 and routing.top_k > 8:
        reasons.append(f"in block FP8 it chooses at most 8 of these experts, not {routing.top_k}")
    return reasons


def cautions(requirements: Requirements) -> list[str]:
    """List the ways in which the backend runs a model, but not quite as the model does."""
    lines = []
    for routing in dict.fromkeys(moe.routing for moe in requirements.moes):
        if routing.method is Method.DeepSeekV3 and routing.num_groups > 1:
            lines.append("Its grouped routing rounds the bias to BF16, which can change experts.")
        if routing.method is Method.MiniMax2 and routing.scale != 1:
            lines.append(
                f"FlashInfer 0.7.8 applies the routing's scale of {routing.scale:g}. Releases "
                "before its PR 3499 fix that at 1, and vLLM 0.32.0 does not check."
            )
    return lines
