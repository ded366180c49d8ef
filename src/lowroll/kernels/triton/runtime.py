"""Starting a kernel, and what it may assume of the device."""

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
    """Such as 90 for an H100, which is also what the interpreter stands in for."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def launch(
    kernel: Any, grid: tuple[int, ...], out: Tensor, *arguments: Any, **options: Any
) -> None:
    """Every kernel's first argument is a tensor that it writes.

    The compiler may not fuse a multiplication with an addition: whether it did could depend on the
    shape of a tile, and so on the batch.
    """
    if all(grid):
        with torch.cuda.device(out.device) if out.is_cuda else nullcontext():
            kernel[grid](out, *arguments, **options, enable_fp_fusion=False)


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int, least: int = 1, most: int = 2**31) -> int:
    """The smallest that holds `size`, within these bounds."""
    return min(most, max(least, 1 << (size - 1).bit_length()))
