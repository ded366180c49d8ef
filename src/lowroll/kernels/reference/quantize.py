"""The definition of every format: work in fp32, divide, clamp, round to nearest even."""

import math

import torch
from torch import Tensor

from lowroll.formats import E2M1, E4M3, QuantizedTensor, Scheme
from lowroll.formats.scheme import SEARCH_CAP, SEARCH_GRID, SEARCH_STEPS
from lowroll.formats.tensor import block_indices, spread

_FRACTION_BITS = 23


def _block_maxima(values: Tensor, scheme: Scheme) -> Tensor:
    maxima = values.abs()
    counts = scheme.grid_shape(values.shape)
    rows, columns = block_indices(scheme, values.shape, values.device)
    for axis, index in ((-1, columns), (-2, rows[:, None])):
        shape = list(maxima.shape)
        shape[axis] = counts[axis]
        zeros = maxima.new_zeros(shape)
        maxima = zeros.scatter_reduce(axis, index.expand_as(maxima), maxima, "amax")
    return maxima


def amax(tensor: Tensor) -> Tensor:
    return _block_maxima(tensor.float(), Scheme(block=(None, None)))[..., 0]


def _exponent(values: Tensor, round_up_by: int) -> Tensor:
    """Return the exponent field of each fp32, after adding `round_up_by` to its fraction field."""
    return (values.view(torch.int32) + round_up_by) >> _FRACTION_BITS


def _scales(maxima: Tensor, scheme: Scheme, overall: Tensor | None) -> Tensor:
    """Compute each block's scale, as stored, from its largest magnitude."""
    element = scheme.element
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    largest = torch.full_like(maxima, element.largest)
    upwards = 2**_FRACTION_BITS - 1
    if scheme.is_mx:
        if scheme.scale_rule == "rceil":
            exponent = _exponent(maxima / largest, upwards)
        else:
            half_step = 2 ** (_FRACTION_BITS - 1 - element.fraction_bits)
            exponent = _exponent(maxima, 0 if scheme.scale_rule == "floor" else half_step)
            exponent -= int(math.log2(element.largest))
        return torch.where(maxima.isfinite(), exponent.clamp(min=0), 255).to(torch.uint8)
    if scheme.has_global_scale:
        assert overall is not None
        scale = maxima / (largest * overall[..., None])
        scale = E4M3.encode(torch.where(scale == 0, 1.0, scale).clamp(min=2**-9))
        return torch.where(maxima.isfinite(), scale, 0x7F)
    scale = maxima / largest
    if overall is not None:
        scale = torch.where(maxima.isfinite(), overall[..., None], scale)
    scale = scale.to(scheme.scale_type.dtype)
    scale = torch.where(scale == 0, 1.0, scale)
    if scheme.scale_rule == "ue8m0":
        powers = (_exponent(scale, upwards) << _FRACTION_BITS).view(torch.float32)
        scale = torch.where(scale.isfinite(), powers, scale)
    return scale


def _search_scales(values: Tensor, usual: Tensor, scheme: Scheme, overall: Tensor | None) -> Tensor:
    """Pick the code near each group's usual scale that leaves the least squared error."""
    kind = scheme.scale_type
    groups = values.abs().unflatten(-1, (usual.shape[-1], scheme.block[1]))
    least, most = (1, 126) if kind is E4M3 else (0, 254)
    best, lowest = usual, torch.full_like(usual, torch.inf, dtype=torch.float32)
    for step in SEARCH_STEPS[kind]:
        tried = (usual.int() + step).clamp(least, most).byte()
        scales = kind.decode(tried)
        divisors = scales if overall is None else scales * overall[..., None]
        divisors = torch.where(divisors == 0, 1.0, divisors)
        ratios = (groups / divisors[..., None]).clamp(max=SEARCH_CAP)
        misses = ratios - E2M1.decode(E2M1.encode(ratios))
        growth = scales / kind.decode(usual)  # NaN for a group that is not finite, which stays so
        error = (misses * misses + SEARCH_GRID - SEARCH_GRID).sum(-1) * growth * growth
        best, lowest = torch.where(error < lowest, tried, best), torch.fmin(error, lowest)
    return best


def quantize(tensor: Tensor, scheme: Scheme, overall: Tensor | None = None) -> QuantizedTensor:
    values = tensor.float()
    if scheme.has_overall_scale and overall is None:
        overall = scheme.overall_scale(amax(values))
    scale = _scales(_block_maxima(values, scheme), scheme, overall)
    if scheme.scale_rule == "mse":
        scale = _search_scales(values, scale, scheme, overall)
    codes = values.new_empty(scheme.codes_shape(values.shape), dtype=torch.uint8)
    scale = scale.view(scheme.scale_shape(values.shape))
    quantized = QuantizedTensor(codes, scale, scheme, overall if scheme.has_global_scale else None)
    divisors = spread(quantized.block_scales(), scheme, values.shape)
    # A product of scales may underflow to zero. What lies under it is then zero too.
    ratios = values / torch.where(divisors == 0, 1.0, divisors)
    if scheme.is_int4:  # Kimi divides in BF16
        ratios = ratios.bfloat16().float()
    codes.copy_(scheme.element.encode(ratios))
    return quantized


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    static = None if overall is None else x.new_full((len(x), 1), overall)
    return quantize(x[:, None], scheme, static).dequantize()[:, 0]
