"""From the tensors of a stored weight to `QuantizedTensor`s, refusing any that cannot be right."""

import functools
import math
from collections.abc import Iterator
from dataclasses import astuple

import torch
from torch import Tensor

from lowroll.checkpoint.dialects import DIALECTS, Declaration, divides
from lowroll.checkpoint.files import TensorHeader, Tensors
from lowroll.checkpoint.geometry import Geometry
from lowroll.checkpoint.inventory import StoredWeight
from lowroll.errors import LowrollError
from lowroll.formats import E2M1, E4M3, E8M0, FP32, QuantizedTensor, Scheme
from lowroll.formats.tensor import spread

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = {
    E4M3: (torch.float8_e4m3fn,),
    E2M1: (torch.uint8,),
    E8M0: (torch.uint8, torch.float8_e8m0fnu),
    FP32: (*_FLOATS, torch.float8_e8m0fnu),
}


def layout_faults(stored: StoredWeight, declaration: Declaration | None) -> Iterator[str]:
    """What the headers alone show to be wrong with a quantized weight."""
    if stored.codes is None:
        yield f"The weights are incomplete; missing: {stored.name}."
        return
    if declaration is None or stored.rule is None:
        silent = declaration.path if declaration else "config.json"
        yield f"{stored.module} is stored quantized, but {silent} declares no format for it."
        return
    geometry, scheme = Geometry.of(stored), stored.rule.scheme
    declared = f"{declaration.path} declares {_describe(scheme)}"
    overall = geometry.overall_shapes
    for what, header, dtypes, shapes, needed in (
        ("codes", stored.codes, _DTYPES[scheme.element], [geometry.codes_shape], True),
        ("scale", stored.scale, _DTYPES[scheme.scale_type], geometry.scale_shapes, True),
        ("global scale", stored.global_scale, _FLOATS, overall, scheme.has_global_scale),
        ("input scale", stored.input_scale, _FLOATS, overall, stored.rule.activations == "static"),
    ):
        if header is None:
            if needed:
                yield f"The {what} of {stored.module} is missing; {declared}, which needs one."
        elif not needed:
            if header is stored.global_scale:
                yield f"The tensor {header.name} is a global scale, but {declared}, which has none."
        elif header.name.removeprefix(stored.module) not in _spellings(declaration.dialect):
            yield (
                f"The tensor {header.name} is not named as in the {declaration.dialect} dialect, "
                f"which {declaration.path} declares."
            )
        elif header.dtype not in dtypes or header.shape not in shapes:
            expected = TensorHeader(header.name, dtypes[0], shapes[0])
            yield f"The tensor {header.name} is {header}, but {declared}: it should be {expected}."
    if scheme.scale_type is not FP32 and geometry.columns % (scheme.block[1] or 1):
        yield f"The width of {stored.module} is {geometry.columns}, but {declared}."
    if _straddles(geometry):
        yield (
            f"In {stored.codes.name}, gate and up ({geometry.rows} rows each) may share blocks of "
            f"{scheme.block[0]} rows, and nothing says whether they do. Quantize them apart."
        )


def _straddles(geometry: Geometry) -> bool:
    """Whether a fused weight's scales would have the same shape with blocks across the seam."""
    height = geometry.scheme.block[0] or 1
    if geometry.parts == 1 or height == 1:
        return False
    return geometry.interleaved or geometry.rows % height > height // 2


@functools.cache
def _spellings(dialect: str) -> set[str]:
    return {suffix for each in DIALECTS[dialect].SPELLINGS for suffix in astuple(each)}


@functools.cache
def _describe(scheme: Scheme) -> str:
    rows, columns = scheme.block
    if not columns:
        return scheme.name
    return f"{scheme.name} in " + (f"groups of {columns}" if rows == 1 else f"{rows}×{columns}")


def decode(stored: StoredWeight, tensors: Tensors, experts: range) -> list[QuantizedTensor]:
    """Each part of a weight that has no `layout_faults`, as a stack of these experts."""
    assert stored.codes
    assert stored.scale
    geometry = Geometry.of(stored)
    scheme = geometry.scheme
    codes = geometry.split(tensors.read(stored.codes.name).view(torch.uint8), experts)
    scale = tensors.read(stored.scale.name)
    scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale.float()
    if scheme.block == (None, None):
        scales = geometry.split_overall(scale, experts)
    else:
        scales = geometry.split(scale, experts)
    if scheme.scale_type is FP32 and scale.itemsize == 1:
        scales = tuple(map(E8M0.decode, scales))
    overall: list[Tensor | None] = [None] * geometry.parts
    inverted = False
    if stored.global_scale:
        inverted = divides(stored.global_scale.name)
        values = positive(tensors, stored.global_scale)
        overall = [each.contiguous() for each in geometry.split_overall(values, experts)]
    parts = [
        QuantizedTensor(c.contiguous(), s.contiguous(), scheme, g, inverted)
        for c, s, g in zip(codes, scales, overall, strict=True)
    ]
    for part in parts:
        if scheme.element.holds_nan(part.codes):
            raise LowrollError(f"The tensor {stored.codes.name} holds NaN codes.")
        if fault := scale_fault(part):
            raise LowrollError(f"The tensor {stored.scale.name} holds a scale that is {fault}.")
    return parts


def scale_fault(part: QuantizedTensor) -> str | None:
    kind, scale = part.scheme.scale_type, part.scale
    if kind.holds_nan(scale):
        return "not finite"
    if kind is E8M0 or scale.numel() == 0:
        return None
    lowest = (scale if kind is FP32 else scale.view(torch.int8)).min()
    if lowest < 0:
        return "negative"
    if lowest == 0:
        # Some writers give a block of zeros a scale of zero, which loses nothing.
        zeroed = (scale == 0).reshape(part.scheme.grid_shape(part.shape))
        lost = part.scheme.element.decode(part.codes)[spread(zeroed, part.scheme, part.shape)]
        if lost.any() or part.scheme.block == (None, None):
            return "zero"
    return None


def positive(tensors: Tensors, header: TensorHeader) -> Tensor:
    """A tensor of scales in fp32, each of which can be divided by."""
    if header.dtype not in _FLOATS or not math.prod(header.shape):
        raise LowrollError(f"The tensor {header.name} is {header}, but a scale must be a float.")
    values = tensors.read(header.name).to(torch.float32, copy=True)
    if (bad := ~(values.isfinite() & (values > 0) & values.reciprocal().isfinite())).any():
        raise LowrollError(
            f"The tensor {header.name} holds the scale {values[bad][0].item()}; every scale must "
            "be positive and finite."
        )
    return values
