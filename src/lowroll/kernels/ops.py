"""The public operations `lowroll.quantize` and `lowroll.route`: validation around a backend."""

import math
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor, Scheme, scheme_for
from lowroll.kernels.selection import backend_for
from lowroll.routing import Routing
from lowroll.utils.isolation import isolated

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@isolated()
def quantize(
    tensor: Tensor | QuantizedTensor,
    format: str = "fp8_block",
    *,
    block: tuple[int, int] | None = None,
    scale_rule: str | None = None,
    amax: float | None = None,
    name: str = "the tensor",
) -> QuantizedTensor:
    """Quantize a matrix, or a stack of matrices, each with scales of its own.

    Args:
        tensor: [..., N, K] in bf16, fp16 or fp32, with any strides. It is only read. A quantized
            tensor is decoded first, so its codes are recomputed for the new scales.
        format: `fp8_block` (also `fp8`), `fp8_block_ue8m0`, `fp8_tensor`, `fp8_channel`, `nvfp4`,
            `mxfp4`, `mxfp8`, `int8`, `int8_channel` or `int4`.
        block: for block FP8, the rows and columns that share a scale; (128, 128) by default.
        scale_rule: another rule than the format's own: `ue8m0` for FP8; `even`, `floor` or
            `rceil` for the MX formats; or, for FP4, `mse`, which searches for the best scales.
        amax: for `fp8_tensor` and `nvfp4`, the magnitude that the overall scale is to cover, so
            that fused matrices can share it. By default, each matrix's own largest.
        name: what an error calls the tensor.
    """
    scheme = _variant(format, block, scale_rule)
    if isinstance(tensor, QuantizedTensor):
        tensor = tensor.dequantize()
    check_tensor(tensor, name)
    if tensor.ndim < 2:
        raise LowrollError(f"Cannot quantize {name}: it is {list(tensor.shape)}, not [..., N, K].")
    scheme.check_width(tensor.shape[-1], name)
    overall = None
    if amax is not None:
        amax = amax.item() if isinstance(amax, Tensor) and amax.numel() == 1 else amax
        if not scheme.has_overall_scale:
            raise LowrollError(f"{format} has no scale for a whole matrix, so it takes no amax.")
        if not isinstance(amax, Real) or not 0 <= amax <= torch.finfo(torch.float32).max:
            raise LowrollError(f"amax must be a finite number, at least 0, not {amax!r}.")
        maxima = tensor.new_full((*tensor.shape[:-2], 1), float(amax), dtype=torch.float32)
        overall = scheme.overall_scale(maxima)
    backend = backend_for(tensor.device)
    quantized = backend.quantize(tensor.detach(), scheme, overall)
    if scheme.scale_type.holds_nan(quantized.scale):
        check_finite(tensor, name)
    return quantized


def _variant(format: str, block: tuple[int, int] | None, scale_rule: str | None) -> Scheme:
    """Return a format's scheme, with another block size or scale rule if one is given."""
    base = scheme_for(format)
    if base is None:
        raise LowrollError(f"{format} has no codes or scales; use tensor.bfloat16() instead.")
    scheme = base if block is None else replace(base, block=block)
    scheme = scheme if scale_rule is None else replace(scheme, scale_rule=scale_rule)
    if scheme.block != base.block and not base.is_block_fp8:
        raise LowrollError(f"{format}'s blocks are fixed; only fp8_block takes another size.")
    return scheme


@isolated()
def route(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Choose experts, and return their ids (int64) and weights (fp32), best first.

    Both are [..., top_k].

    Args:
        logits: [..., experts] in bf16, fp16 or fp32.
        routing: the method.
        bias: [experts], exactly if the routing has a `bias_space`. It is used in fp32.
    """
    if not isinstance(routing, Routing):
        raise LowrollError(f"Expected a Routing, not {type(routing).__name__}.")
    check_tensor(logits, "the logits")
    if logits.ndim == 0:
        raise LowrollError("The logits must be [..., experts], not one number.")
    *tokens, experts = logits.shape
    routing.check_experts(experts)
    check_finite(logits, "the logits")
    if bias is None and routing.bias_space:
        raise LowrollError("This routing needs a bias.")
    if bias is not None:
        if not routing.bias_space:
            raise LowrollError(
                "A bias was given, so the routing's bias_space must be 'score' or 'logit'."
            )
        check_tensor(bias, "the bias")
        if bias.shape != (experts,):
            raise LowrollError(f"The bias is {list(bias.shape)}, but there are {experts} experts.")
        check_finite(bias, "the bias")
        bias = bias.detach().to(logits.device, torch.float32)
    backend = backend_for(logits.device)
    ids, weights = backend.route(logits.detach().float().reshape(-1, experts), routing, bias)
    return ids.view(*tokens, routing.top_k), weights.view(*tokens, routing.top_k)


def check_tensor(tensor: object, name: str) -> None:
    """Refuse anything but a dense floating-point tensor that holds its values."""
    if not isinstance(tensor, Tensor):
        raise LowrollError(f"Expected a torch.Tensor for {name}, not {type(tensor).__name__}.")
    if tensor.dtype not in _DTYPES:
        raise LowrollError(f"Expected bf16, fp16 or fp32 for {name}, not {tensor.dtype}.")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise LowrollError(f"Expected a dense tensor for {name}, not a meta or sparse one.")
    if hasattr(tensor, "full_tensor"):
        raise LowrollError(f"Expected all of {name}, not a shard; pass its full_tensor().")


def check_finite(tensor: Tensor, name: str) -> None:
    """Refuse NaN and inf, giving the position of the first."""
    if tensor.numel() == 0 or all(map(math.isfinite, tensor.detach().aminmax())):
        return
    first = tensor.isfinite().flatten().byte().argmin()
    position = [int(index) for index in torch.unravel_index(first, tensor.shape)]
    value = tensor[tuple(position)].item()
    raise LowrollError(f"Found {value} in {name} at {position}; every value must be finite.")
