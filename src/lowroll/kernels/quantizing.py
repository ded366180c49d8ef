"""`lowroll.quantize`: the checks around a backend's quantizer."""

from dataclasses import replace

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor, scheme_for
from lowroll.kernels.selection import select_backend

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def quantize(
    tensor: Tensor | QuantizedTensor,
    format: str = "fp8_block",
    *,
    block: tuple[int, int] | None = None,
    scale_rule: str | None = None,
    name: str = "the tensor",
) -> QuantizedTensor:
    """Quantize a matrix, or a stack of matrices.

    Args:
        tensor: [..., N, K] in bf16, fp16 or fp32, of any shape and strides. It is only read. A
            quantized tensor is decoded first, so its codes are recomputed for the new scales.
        format: `fp8_block`, also spelled `fp8`.
        block: the rows and columns that share a scale; (128, 128) by default.
        scale_rule: `amax/448` (the default), or `ue8m0` for scales that are powers of two.
        name: what an error calls the tensor.
    """
    scheme = scheme_for(format)
    if scheme is None:
        raise LowrollError(f"{format} has no codes or scales; use tensor.bfloat16() instead.")
    if block is not None:
        scheme = replace(scheme, block=block)
    if scale_rule is not None:
        scheme = replace(scheme, scale_rule=scale_rule)
    if isinstance(tensor, QuantizedTensor):
        tensor = tensor.dequantize()
    check_tensor(tensor, name)
    if tensor.ndim < 2:
        raise LowrollError(f"Cannot quantize {name}: it is {list(tensor.shape)}, not [..., N, K].")
    backend = select_backend("cpu" if tensor.is_cpu else "reference")
    quantized = backend.quantize(tensor.detach(), scheme)
    if not quantized.scale.isfinite().all():
        check_finite(tensor, name)
    return quantized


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
    if tensor.numel() == 0 or all(extreme.isfinite() for extreme in tensor.aminmax()):
        return
    first = tensor.isfinite().flatten().byte().argmin()
    position = [int(index) for index in torch.unravel_index(first, tensor.shape)]
    value = tensor[tuple(position)].item()
    raise LowrollError(f"Found {value} in {name} at {position}; every weight must be finite.")
