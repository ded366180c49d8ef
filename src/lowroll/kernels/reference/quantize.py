"""Block FP8, as defined: work in fp32, divide, clamp, round to nearest even."""

import torch
from torch import Tensor

from lowroll.formats import E4M3_MAX, QuantizedTensor, Scheme
from lowroll.formats.tensor import block_indices, spread


def _block_maxima(magnitudes: Tensor, scheme: Scheme) -> Tensor:
    blocks = block_indices(scheme, magnitudes.shape, magnitudes.device)
    counts = scheme.scale_shape(magnitudes.shape)
    for axis, index in ((-1, blocks[1]), (-2, blocks[0][:, None])):
        shape = list(magnitudes.shape)
        shape[axis] = counts[axis]
        zeros = magnitudes.new_zeros(shape)
        magnitudes = zeros.scatter_reduce(axis, index.expand_as(magnitudes), magnitudes, "amax")
    return magnitudes


def quantize(tensor: Tensor, scheme: Scheme) -> QuantizedTensor:
    values = tensor.float()
    maxima = _block_maxima(values.abs(), scheme)
    # On a GPU, torch divides by a Python number by multiplying with its reciprocal.
    scale = maxima / torch.full_like(maxima, E4M3_MAX)
    scale = torch.where(scale == 0, 1.0, scale)
    if scheme.scale_rule == "ue8m0":
        powers = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scale = torch.where(scale.isfinite(), powers, scale)
    scaled = (values / spread(scale, scheme, values.shape)).clamp(-E4M3_MAX, E4M3_MAX)
    codes = scaled.to(torch.float8_e4m3fn).contiguous().view(torch.uint8)
    return QuantizedTensor(codes, scale, scheme)
