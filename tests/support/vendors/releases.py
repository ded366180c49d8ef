"""The 26 published checkpoints: the architecture of each, and what it quantizes how."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from vendors import architectures as a
from vendors import encodings as e


class Release(NamedTuple):
    """A published checkpoint.

    Attributes:
        layers: the layers that its shrunken copy keeps, which include one of each kind.
        encoding: given its configuration files and a linear layer's name, the encoding or None.
        kv_scales: whether each attention module has ModelOpt's key and value scales.
        tensors: the number of tensors in the real files, where others have reported it.
        gib: their size in GiB, likewise.
    """

    architecture: Callable
    layers: tuple[int, ...]
    encoding: Callable = lambda files, module: None
    kv_scales: bool = False
    tensors: int | None = None
    gib: float | None = None


def _all_but_the_head(encoding):
    return lambda files, module: None if module.endswith("head") else encoding


def _routed_experts(encoding, mark=".experts."):
    return lambda files, module: encoding if mark in module else None


def _deepseek_v4(files, module):
    if ".experts." in module:
        return e.deepseek_v4_fp4
    return None if module == "head" else e.deepseek_v4_fp8


def _modelopt(files, module):
    """Follow the publisher's own lists, in which `*` is a wildcard."""
    sidecar = files.get("hf_quant_config.json")
    declared = sidecar["quantization"] if sidecar else files["config.json"]["quantization_config"]
    excluded = declared.get("exclude_modules") or declared["ignore"]
    if any(fnmatchcase(module, pattern) for pattern in excluded):
        return None
    if declared["quant_algo"] == "MIXED_PRECISION":
        layer, experts, _ = module.partition(".experts.")
        declared = declared["quantized_layers"].get(layer + experts[:-1])
    return declared and (e.modelopt_fp8 if declared["quant_algo"] == "FP8" else e.modelopt_nvfp4)


_FP8 = _all_but_the_head(e.deepseek_fp8)
_MXFP4 = _routed_experts(e.gpt_oss_mxfp4)
_DEEPSEEK = a.deepseek_v3, (0, 3)
_KIMI_K25 = a.kimi_k25, (0, 1)
_MINIMAX = a.minimax_m2, (0, 1)
_NANO = a.nemotron_h, (0, 1, 4, 5)
_SUPER = a.nemotron_h, (0, 1, 7)
_QWEN3 = a.qwen3_moe, (0, 1)
_QWEN3_5 = a.qwen3_5_moe, (0, 3)
_STEP = a.step3p7, (0, 3, 44)

RELEASES = {
    "deepseek-ai--DeepSeek-R1": Release(*_DEEPSEEK, _FP8),
    "nvidia--DeepSeek-V3.1-NVFP4": Release(*_DEEPSEEK, _modelopt, kv_scales=True),
    "deepseek-ai--DeepSeek-V3.2": Release(
        *_DEEPSEEK, _all_but_the_head(e.deepseek_v32_fp8), tensors=92_425, gib=642.12
    ),
    "deepseek-ai--DeepSeek-V4-Flash": Release(a.deepseek_v4, (0, 2, 3), _deepseek_v4),
    "zai-org--GLM-5-FP8": Release(*_DEEPSEEK, _FP8),
    "nvidia--GLM-5-NVFP4": Release(*_DEEPSEEK, _modelopt),
    "moonshotai--Kimi-K2-Instruct": Release(a.kimi_k2, (0, 1), _FP8, tensors=139_644, gib=958.49),
    "moonshotai--Kimi-K2.5": Release(
        *_KIMI_K25, _routed_experts(e.kimi_int4), tensors=208_550, gib=554.27
    ),
    "nvidia--Kimi-K2.5-NVFP4": Release(*_KIMI_K25, _modelopt, kv_scales=True),
    "MiniMaxAI--MiniMax-M2.5": Release(*_MINIMAX, _FP8, tensors=96_103, gib=214.32),
    "nvidia--MiniMax-M2.5-NVFP4": Release(*_MINIMAX, _modelopt, kv_scales=True),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": Release(*_NANO),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4": Release(*_NANO, _modelopt, tensors=24_147),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": Release(*_SUPER, _modelopt, kv_scales=True),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4": Release(*_SUPER, _modelopt, kv_scales=True),
    "Qwen--Qwen3-235B-A22B": Release(*_QWEN3),
    "Qwen--Qwen3-30B-A3B": Release(*_QWEN3, tensors=18_867, gib=56.87),
    "Qwen--Qwen3-30B-A3B-FP8": Release(*_QWEN3, _all_but_the_head(e.qwen_fp8)),
    "nvidia--Qwen3-235B-A22B-NVFP4": Release(*_QWEN3, _modelopt, kv_scales=True),
    "Qwen--Qwen3.5-35B-A3B": Release(*_QWEN3_5),
    "nvidia--Qwen3.5-397B-A17B-NVFP4": Release(*_QWEN3_5, _modelopt, kv_scales=True),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": Release(*_QWEN3_5, _modelopt, tensors=124_468),
    "openai--gpt-oss-120b": Release(a.gpt_oss, (0, 1), _MXFP4),
    "openai--gpt-oss-20b": Release(a.gpt_oss, (0, 1), _MXFP4),
    "stepfun-ai--Step-3.7-Flash": Release(*_STEP, tensors=1_471),
    "stepfun-ai--Step-3.7-Flash-FP8": Release(
        *_STEP, _routed_experts(e.deepseek_fp8, ".moe."), tensors=1_597
    ),
}
"""The releases, by the names of their folders among the shared configurations."""
