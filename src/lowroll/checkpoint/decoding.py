"""Validation of a stored weight's tensors, and their decoding into `QuantizedTensor`s."""

import math
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lowroll.checkpoint.dialects import DIALECTS, QuantConfig, is_divisor
from lowroll.checkpoint.files import TensorHeader, TensorStore
from lowroll.checkpoint.inventory import StoredWeight
from lowroll.checkpoint.storage import WeightStorage
from lowroll.errors import LowrollError
from lowroll.formats import BF16, E2M1, E4M3, E8M0, FP32, INT4, INT8, QuantizedTensor, Scheme
from lowroll.formats.tensor import spread

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The dtypes that each number type may be stored as. The first is the one that is written.
STORAGE_DTYPES = {
    E4M3: (torch.float8_e4m3fn,),
    E2M1: (torch.uint8, torch.int8),
    INT4: (torch.int8,),
    INT8: (torch.int8,),
    E8M0: (torch.uint8, torch.float8_e8m0fnu),
    FP32: (*_FLOATS, torch.float8_e8m0fnu),
    BF16: (torch.bfloat16,),
}


def codes_dtypes(storage: WeightStorage) -> tuple[torch.dtype, ...]:
    """List the dtypes that a weight's codes may be stored as. The first is the one written."""
    return (torch.int32,) if storage.in_words else STORAGE_DTYPES[storage.scheme.element]


class HeaderFault(IntEnum):
    """The kinds of error in a weight's headers. An earlier one may be the cause of later ones."""

    CODES_SHAPE = auto()
    MISSING_SCALE = auto()
    SCALE_SHAPE = auto()
    OTHER = auto()


class HeaderError(NamedTuple):
    """One thing that is wrong with a weight's headers, as a sentence and as a kind."""

    message: str
    fault: HeaderFault = HeaderFault.OTHER


def header_errors(weight: StoredWeight, config: QuantConfig | None) -> Iterator[HeaderError]:
    """Yield each thing that the headers show to be wrong with a quantized weight."""
    if weight.codes is None:
        yield HeaderError(f"The weights are incomplete; missing: {weight.name}.")
        return
    module = weight.module
    if config is None or weight.rule is None:
        path = config.path if config else "config.json"
        yield HeaderError(f"{module} is stored quantized, but {path} declares no format for it.")
        return
    storage = WeightStorage.of(weight)
    scheme = storage.scheme
    declared = f"{config.path} declares {_describe(scheme)}"
    overall_shapes = storage.overall_shapes
    for what, header, dtypes, shapes, is_needed in (
        ("codes", weight.codes, codes_dtypes(storage), [storage.codes_shape], True),
        ("scale", weight.scale, STORAGE_DTYPES[scheme.scale_type], storage.scale_shapes, True),
        ("global scale", weight.global_scale, _FLOATS, overall_shapes, scheme.has_global_scale),
        ("input scale", weight.input_scale, _FLOATS, overall_shapes, weight.has_static_inputs),
    ):
        if header is None:
            if is_needed:
                message = f"The {what} of {module} is missing; {declared}, which needs one."
                yield HeaderError(message, HeaderFault.MISSING_SCALE)
            continue
        subject = f"The tensor {header.name}"
        fault = HeaderFault.OTHER
        if header.shape not in shapes:
            fault = HeaderFault.CODES_SHAPE if header is weight.codes else HeaderFault.SCALE_SHAPE
        if not is_needed:
            if header is weight.global_scale:
                yield HeaderError(f"{subject} is a global scale, but {declared}, which has none.")
        elif header.name.removeprefix(module) not in _suffixes_of(config.dialect):
            dialect = f"the {config.dialect} dialect, which {config.path} declares"
            yield HeaderError(f"{subject} is not named as in {dialect}.", fault)
        elif header.dtype not in dtypes or header.shape not in shapes:
            expected = TensorHeader(header.name, dtypes[0], shapes[0])
            message = f"{subject} is {header}, but {declared}: it should be {expected}."
            yield HeaderError(message, fault)
    if storage.columns % storage.column_multiple:
        yield HeaderError(f"The width of {module} is {storage.columns}, but {declared}.")
    if _parts_may_share_blocks(storage):
        yield HeaderError(
            f"In {weight.codes.name}, gate and up ({storage.rows} rows each) may share blocks of "
            f"{scheme.block[0]} rows, and nothing says whether they do. Quantize them apart."
        )


def _parts_may_share_blocks(storage: WeightStorage) -> bool:
    """Say whether the scales would have the same shape if a block spanned gate and up."""
    height = storage.scheme.block[0] or 1
    if storage.parts == 1 or height == 1:
        return False
    return storage.interleaved or storage.rows % height > height // 2


@cache
def _suffixes_of(dialect: str) -> set[str]:
    return {suffix for suffixes in DIALECTS[dialect].READ_SUFFIXES for suffix in suffixes}


@cache
def _describe(scheme: Scheme) -> str:
    rows, columns = scheme.block
    if not columns:
        return scheme.name
    return f"{scheme.name} in " + (f"groups of {columns}" if rows == 1 else f"{rows}×{columns}")


def decode(weight: StoredWeight, tensors: TensorStore, experts: range) -> list[QuantizedTensor]:
    """Read some experts of a weight that has no `header_errors`, as a stack for each part."""
    assert weight.codes
    assert weight.scale
    storage = WeightStorage.of(weight)
    scheme = storage.scheme
    stored = tensors.read(weight.codes.name)
    stored = stored if storage.in_words else stored.view(torch.uint8)
    stored_parts = storage.split(stored, experts)
    if any(map(storage.exceeds_its_bits, stored_parts)):
        raise LowrollError(f"The tensor {weight.codes.name} holds codes that do not fit 4 bits.")
    codes = list(map(storage.to_codes, stored_parts))

    scale = tensors.read(weight.scale.name)
    scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale.to(scheme.scale_type.dtype)
    split = storage.split_overall if scheme.is_per_tensor else storage.split
    scales = split(scale, experts)
    if scheme.scale_type is FP32 and scale.itemsize == 1:  # powers of two, stored as exponents
        scales = tuple(map(E8M0.decode, scales))

    global_scales: list[Tensor | None] = [None] * storage.parts
    inverted = False
    if weight.global_scale:
        values = read_scale(tensors, weight.global_scale)
        global_scales = [part.contiguous() for part in storage.split_overall(values, experts)]
        inverted = is_divisor(weight.global_scale.name)

    parts = [
        QuantizedTensor(codes[i], scales[i].contiguous(), scheme, overall, inverted)
        for i, overall in enumerate(global_scales)
    ]
    for part in parts:
        if scheme.element.holds_nan(part.codes):
            raise LowrollError(f"The tensor {weight.codes.name} holds NaN codes.")
        if defect := invalid_scale(part):
            raise LowrollError(f"The tensor {weight.scale.name} holds a scale that is {defect}.")
    return parts


def invalid_scale(tensor: QuantizedTensor) -> str | None:
    """Say how a block scale is invalid, if one is: `not finite`, `negative` or `zero`."""
    scheme = tensor.scheme
    scale = tensor.scale
    if scheme.scale_type.holds_nan(scale):
        return "not finite"
    if scheme.is_mx or scale.numel() == 0:
        return None
    # An E4M3 byte has the sign of the same byte as an integer.
    lowest = (scale if scale.is_floating_point() else scale.view(torch.int8)).min()
    if lowest < 0 and not scheme.is_integer:  # whose writers may flip a group, to use -8 or -128
        return "negative"
    if lowest <= 0:
        # Some writers give a block of zeros a scale of zero, which loses nothing.
        is_zero = (scale == 0).reshape(scheme.grid_shape(tensor.shape))
        lost = scheme.element.decode(tensor.codes)[spread(is_zero, scheme, tensor.shape)]
        if lost.any() or scheme.is_per_tensor:
            return "zero"
    return None


def read_scale(tensors: TensorStore, header: TensorHeader) -> Tensor:
    """Read overall scales in fp32, refusing any that could not be divided by."""
    if header.dtype not in _FLOATS or not math.prod(header.shape):
        raise LowrollError(f"The tensor {header.name} is {header}, but a scale must be a float.")
    values = tensors.read(header.name).to(torch.float32, copy=True)
    is_valid = values.isfinite() & (values > 0) & values.reciprocal().isfinite()
    if not is_valid.all():
        raise LowrollError(
            f"The tensor {header.name} holds the scale {values[~is_valid][0].item()}; every scale "
            "must be positive and finite."
        )
    return values
