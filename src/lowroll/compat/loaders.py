"""The weights that a target's loader fails on or gets wrong, whatever their size."""

from dataclasses import dataclass

from lowroll.checkpoint.inventory import StoredWeight
from lowroll.planning import Role

_DEQUANTIZE = "Load the output of `lowroll convert --format bf16` instead."


@dataclass(frozen=True)
class Gap:
    cause: str
    remedy: str = _DEQUANTIZE


_COMPRESSED_EXPERTS = {
    "fp8_block": Gap(
        "transformers fails to load experts in block FP8 from compressed-tensors.",
        "Convert with --dialect fp8.",
    ),
    "nvfp4": Gap("transformers silently leaves out the global scale of NVFP4 experts."),
    "mxfp8": Gap(
        "transformers fails to load experts in MXFP8 from compressed-tensors.",
        "Convert with --dialect fp8.",
    ),
}


def gap_in(target: str, dialect: str, model_type: str, stored: StoredWeight) -> Gap | None:
    """What goes wrong when the target loads a quantized weight that is sound in itself."""
    if stored.place is None or stored.rule is None:
        return None
    if target == "transformers":
        return _in_transformers(dialect, stored)
    if stored.module.endswith(("moe.input_linear", "moe.output_linear")):
        return Gap(
            "vLLM and SGLang know no name for the scales of Granite's stacked experts.",
            "Convert again with lowroll, which stores each expert by itself.",
        )
    if model_type == "gpt_oss" and stored.place.piece.expert is not None:
        return Gap(
            "vLLM and SGLang know no names for gpt-oss's experts one by one.",
            "Convert with --format mxfp4 --dialect mxfp4.",
        )
    return None


def _in_transformers(dialect: str, stored: StoredWeight) -> Gap | None:
    assert stored.place
    assert stored.rule
    if dialect == "modelopt":
        return Gap("transformers has no loader for modelopt: it fails, or takes codes for weights.")
    if dialect == "fp8" and stored.scale and stored.scale.name.endswith(".weight_scale"):
        return Gap("transformers drops scales named weight_scale, and loads the bare codes.")
    if stored.place.entry.role is not Role.EXPERTS or dialect == "mxfp4":
        return None
    if stored.place.is_stack or stored.place.entry.pieces[0].expert is None:
        return Gap(
            "transformers dequantizes experts only if they are stored one by one, in a model that "
            "it saves that way itself. Others it may silently load unscaled, or leave random."
        )
    if dialect == "compressed-tensors":
        return _COMPRESSED_EXPERTS.get(stored.rule.scheme.name)
    return None
