"""What vLLM's `flashinfer_trtllm` MoE backend takes. Read from the sources, not run."""

from dataclasses import replace

from lowroll.kernels.selection import Verdict
from lowroll.kernels.supports import MoeRequirements, Requirements, Supports
from lowroll.routing import RoutingMethod

VERSIONS = "vLLM 0.32.0 with FlashInfer 0.7.8, on SM10x GPUs"

_SUPPORTS = Supports(
    formats={
        "bf16": ["none"],
        "fp8_block": ["dynamic"],
        "fp8_block_ue8m0": ["dynamic"],
        "fp8_tensor": ["static"],
        "nvfp4": ["static", "dynamic"],
        "mxfp4": ["none"],
        "mxfp8": ["dynamic"],
    }
)
_ALL, _BLOCKS = (1, 2, 3, 4, 6, 7, 8), (1, 2, 4, 6, 7, 8)
_METHODS = {"bf16": _ALL, "fp8_tensor": _ALL, "nvfp4": _ALL, "mxfp4": (1, 2, 4)}
_FUNCTIONS = {
    "bf16": ("silu", "relu2"),
    "fp8_tensor": ("silu", "relu2"),
    "mxfp4": ("silu", "gpt_oss"),
}
# FlashInfer's most experts and top-k, by method.
_LIMITS = {1: (2048, 32), 2: (1024, 22), 3: (128, 1), 4: (2048, 32), 7: (1024, 32)}


def _against_groups(moe: MoeRequirements, format: str) -> list[str]:
    routing, reasons = moe.routing, list[str]()
    if routing.method is not RoutingMethod.DeepSeekV3:
        return reasons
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


def judge(needs: Requirements) -> Verdict:
    """vLLM tries the kernel that routes inside first, and then one that is handed the experts."""
    reasons = [] if needs.moes else ["it runs experts, and the model has none"]
    routing_reasons: list[str] = []
    for moe in needs.moes:
        format = moe.precisions[0].format
        experts, top_k = _LIMITS.get(moe.routing.method, (256, 8))
        supports = replace(
            _SUPPORTS,
            functions=_FUNCTIONS.get(format, ("silu", "relu2", "clamped_silu", "gpt_oss")),
            routing_methods=[RoutingMethod(value) for value in _METHODS.get(format, _BLOCKS)],
            max_experts=experts,
            max_top_k=top_k,
        )
        reasons += supports.against_experts(moe)
        inside = supports.against_routing(moe) + _against_groups(moe, format)
        # Per-tensor FP8 has no kernel of the second kind.
        (reasons if format == "fp8_tensor" else routing_reasons).extend(inside)
    unique = (tuple(dict.fromkeys(each)) for each in (reasons, routing_reasons))
    return Verdict("flashinfer_trtllm", *unique)


def cautions(needs: Requirements) -> list[str]:
    """Where it runs, but not quite as the model does."""
    lines = []
    for routing in dict.fromkeys(moe.routing for moe in needs.moes):
        if routing.method is RoutingMethod.DeepSeekV3 and routing.num_groups > 1:
            lines.append("Its grouped routing rounds the bias to BF16, which can change experts.")
        if routing.method is RoutingMethod.MiniMax2 and routing.scale != 1:
            lines.append(
                f"FlashInfer 0.7.8 applies the routing's scale of {routing.scale:g}. Releases "
                "before its PR 3499 fix that at 1, and vLLM 0.32.0 does not check."
            )
    return lines
