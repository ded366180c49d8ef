"""Launching kernels, indexing within them, and what they may assume of the device."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@functools.cache
def capability(device: torch.device) -> int:
    """Return the compute capability, such as 90 for an H100. The interpreter counts as one."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def has_fp8(device: torch.device) -> bool:
    """Say whether a device's tensor cores and casts take FP8."""
    return capability(device) >= 89


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    out: Tensor | tuple[Tensor, ...],
    *arguments: Any,
    **options: Any,
) -> None:
    """Launch a kernel on the device of its output or outputs, unless its grid is empty.

    The compiler may not fuse a multiplication with an addition: whether it did could depend on the
    shape of a tile, and so on the batch.
    """
    if all(grid):
        device = (out if isinstance(out, Tensor) else out[0]).device
        with torch.cuda.device(device.index) if device.type == "cuda" else nullcontext():
            kernel[grid](out, *arguments, **options, enable_fp_fusion=False)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int, least: int = 1, most: int = 2**31) -> int:
    """Return the smallest power of two that holds `size`, within these bounds."""
    return min(most, max(least, 1 << (size - 1).bit_length()))


@triton.jit
def arange64(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Count from `first` in 64 bits, as one of DeepSeek's expert stacks passes 2³¹ elements."""
    return first + tl.arange(0, COUNT).to(tl.int64)


@triton.jit
def pid64(AXIS: tl.constexpr) -> tl.tensor:
    """Return the program's id along an axis, in 64 bits."""
    return tl.program_id(AXIS).to(tl.int64)
