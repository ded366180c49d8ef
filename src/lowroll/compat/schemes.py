"""The precisions that a dialect can declare, but for which a server has no kernels.

The table is read from vLLM 0.32.0 and SGLang 1.0.1.
"""

from dataclasses import dataclass

from lowroll.planning import Role

_FP8 = ("fp8_block", "fp8_tensor", "fp8_channel")
_WEIGHT_ONLY = ("none",)
_ANY_ACTIVATIONS = ("none", "dynamic", "static")
_DYNAMIC = "Convert with --activations dynamic."
_NO_ROUNDING = "Convert with --activations none."


@dataclass(frozen=True)
class SchemeGap:
    """Some precisions that these servers cannot load, in the layers that have these roles."""

    targets: tuple[str, ...]
    dialect: str
    formats: tuple[str, ...]
    activations: tuple[str, ...]
    roles: tuple[Role, ...]
    cause: str
    remedy: str


_GAPS = (
    SchemeGap(
        ("vllm", "sglang"),
        "compressed-tensors",
        _FP8,
        _WEIGHT_ONLY,
        (Role.EXPERTS,),
        "vLLM and SGLang have no scheme for FP8 experts with BF16 inputs.",
        _DYNAMIC,
    ),
    SchemeGap(
        ("sglang",),
        "compressed-tensors",
        ("mxfp8",),
        _ANY_ACTIVATIONS,
        (Role.EXPERTS,),
        "SGLang has no scheme for MXFP8 experts in compressed-tensors.",
        "Convert with --dialect modelopt.",
    ),
    SchemeGap(
        ("sglang",),
        "compressed-tensors",
        ("fp8_block", "mxfp8"),
        _WEIGHT_ONLY,
        (Role.LINEAR,),
        "SGLang has no scheme for blocks of FP8 with BF16 inputs.",
        _DYNAMIC,
    ),
    SchemeGap(
        ("sglang",),
        "modelopt",
        ("fp8_channel",),
        _ANY_ACTIVATIONS,
        (Role.LINEAR, Role.EXPERTS),
        "SGLang does not know modelopt's FP8 with a scale for each channel.",
        "Convert with --dialect compressed-tensors.",
    ),
    SchemeGap(
        ("sglang",),
        "compressed-tensors",
        ("int8_channel",),
        ("dynamic", "static"),
        (Role.EXPERTS,),
        "On a GPU, SGLang has no scheme for INT8 experts with INT8 inputs.",
        _NO_ROUNDING,
    ),
    SchemeGap(
        ("vllm",),
        "compressed-tensors",
        ("int8_channel",),
        ("static",),
        (Role.EXPERTS,),
        "vLLM has no scheme for INT8 experts with static inputs.",
        _DYNAMIC,
    ),
    SchemeGap(
        ("vllm",),
        "compressed-tensors",
        ("int8", "int4"),
        ("dynamic", "int8"),
        (Role.EXPERTS,),
        "On a GPU, vLLM has no scheme for experts in groups of integers with INT8 inputs.",
        _NO_ROUNDING,
    ),
)


def missing_scheme(
    target: str, dialect: str, role: Role, format: str, activations: str
) -> SchemeGap | None:
    """Find the reason for which a server cannot load a layer in this precision, if there is one."""
    for gap in _GAPS:
        is_declared = dialect == gap.dialect and format in gap.formats
        is_in_layer = role in gap.roles and activations in gap.activations
        if is_declared and is_in_layer and target in gap.targets:
            return gap
    return None
