"""The grouped matmuls of a backward pass, on floats, and the gradients of a linear layer.

Each of a stack's E matrices has a group of rows. Rows come either as [E, T, width], or as
[pairs, width] with `bounds` [E + 1], which say where each group begins. Operands are both BF16 or
both fp32, and sums are fp32. A kernel gets each tensor as a pointer and its three strides.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.gradients import Projection
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import dot, narrow
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two

# The side of a tile of the output, and the terms that a step sums.
_TILES = {torch.bfloat16: (128, 64), torch.float32: (64, 32)}


@triton.jit
def _pointers(stack: tl.tuple, group: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return stack[0] + group * stack[1] + rows[:, None] * stack[2] + columns[None, :] * stack[3]


@triton.jit
def _span(bounds: tl.tensor, group: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a group's first row, and the row after its last."""
    if bounds is None:
        return count * 0, count
    else:
        return tl.load(bounds + group), tl.load(bounds + group + 1)


@triton.jit
def _tile_product(
    a: tl.tuple,
    b: tl.tuple,
    group: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Compute a[group, rows, first:end] @ b[group, first:end, columns]."""
    terms = arange64(first, STEP)
    left, right = _pointers(a, group, rows, terms), _pointers(b, group, terms, columns)
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(first, end, STEP):
        exists = tl.arange(0, STEP) < end - start
        a_tile = tl.load(left, row_mask[:, None] & exists[None, :], 0.0)
        b_tile = tl.load(right, exists[:, None] & column_mask[None, :], 0.0)
        total = dot(a_tile, b_tile, total)
        left += STEP * a[3]
        right += STEP * b[2]
    return total


@triton.jit(do_not_specialize=["count"])
def _project_rows(
    out: tl.tensor,
    out_strides: tl.tuple,
    x: tl.tuple,
    matrices: tl.tuple,
    bounds: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    groups: tl.constexpr,
    GROUPS: tl.constexpr,
    ADDS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Multiply a tile of rows by their group's matrix.

    With `bounds`, the tiles of group g are numbered from bounds[g] // TILE + g, which leaves room
    for each group to end in a partial tile.
    """
    across = tl.cdiv(outputs, TILE)
    tile = tl.program_id(0) // across
    columns = arange64(pid64(0) % across * TILE, TILE)
    in_width = columns < outputs
    group = pid64(1)
    if bounds is not None:
        each = tl.arange(0, GROUPS)
        first_tiles = tl.load(bounds + each, each < groups, 0) // TILE + each
        has_begun = (each < groups) & (first_tiles <= tile)
        group = tl.max(tl.where(has_begun, each, 0)).to(tl.int64)
        tile -= tl.max(tl.where(has_begun, first_tiles, 0))
    first, end = _span(bounds, group, count)
    if first + tile * TILE < end:
        rows = arange64(first + tile * TILE, TILE)
        in_group = rows < end
        total = _tile_product(
            x, matrices, group, rows, columns, in_group, in_width, 0, inputs, STEP
        )
        if order is not None:
            rows = tl.load(order + rows, in_group, 0).to(tl.int64)
        target = out + group * out_strides[0] + rows[:, None] * out_strides[1] + columns[None, :]
        mask = in_group[:, None] & in_width[None, :]
        if ADDS:
            total += tl.load(target, mask, 0.0)
        tl.store(target, total, mask)


@triton.jit(do_not_specialize=["count"])
def _sum_outer_products(
    out: tl.tensor,
    out_strides: tl.tuple,
    dy: tl.tuple,
    x: tl.tuple,
    bounds: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Compute a tile of a matrix's gradient, from all of its group's rows. `dy` is transposed."""
    group = pid64(1)
    across = tl.cdiv(width, TILE)
    rows = arange64(pid64(0) // across * TILE, TILE)
    columns = arange64(pid64(0) % across * TILE, TILE)
    in_height, in_width = rows < height, columns < width
    first, end = _span(bounds, group, count)
    total = _tile_product(dy, x, group, rows, columns, in_height, in_width, first, end, STEP)
    offsets = rows[:, None] * out_strides[1] + columns[None, :] * out_strides[2]
    mask = in_height[:, None] & in_width[None, :]
    tl.store(out + group * out_strides[0] + offsets, narrow(total, out.dtype.element_ty), mask)


def _strides(x: Tensor) -> tuple[int, ...]:
    """Return the strides along groups, rows and columns. All groups index a matrix alike."""
    return x.stride() if x.ndim == 3 and len(x) > 1 else (0, *x.stride()[-2:])


def _stack(x: Tensor) -> tuple[Any, ...]:
    return x, *_strides(x)


def _options(device: torch.device) -> dict[str, Any]:
    return {"num_warps": 8, "num_stages": 3 if runtime.capability(device) in (80, 90, 100) else 2}


def project(
    out: Tensor,
    x: Tensor,
    matrices: Tensor,
    bounds: Tensor | None = None,
    *,
    order: Tensor | None = None,
    adds: bool = False,
) -> Tensor:
    """Write each row of x times its group's matrix, of [E, inputs, outputs], and return `out`.

    Args:
        out: fp32, with contiguous rows.
        order: the row of `out` that each row of x goes to, if that is not its own.
        adds: add to what `out` holds.
    """
    groups, inputs, outputs = matrices.shape
    count = x.shape[-2]
    tile, step = _TILES[x.dtype]
    across = ceil_div(outputs, tile)
    if bounds is None:
        grid = ceil_div(count, tile) * across, groups
    else:
        grid = (count // tile + groups) * across, 1
    tensors = out, _strides(out), _stack(x), _stack(matrices), bounds, order
    sizes = count, inputs, outputs, groups, power_of_two(groups), adds, tile, step
    runtime.launch(_project_rows, grid, *tensors, *sizes, **_options(out.device))
    return out


def write_weight_grad(out: Tensor, dy: Tensor, x: Tensor, bounds: Tensor | None = None) -> None:
    """Write each group's dy.T @ x into `out` [E, N, K], rounded once. An empty group gets zeros."""
    groups, height, width = out.shape
    tile, step = _TILES[x.dtype]
    grid = ceil_div(height, tile) * ceil_div(width, tile), groups
    tensors = out, _strides(out), _stack(dy.mT), _stack(x), bounds
    sizes = x.shape[-2], height, width, tile, step
    runtime.launch(_sum_outer_products, grid, *tensors, *sizes, **_options(out.device))


def linear(dy: Tensor, x: Tensor, projection: Projection) -> Tensor:
    matrices = projection.weight.as_floats()

    def grouped(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (len(matrices), -1)).transpose(0, 1)

    dy = grouped(dy.to(matrices.dtype).contiguous())
    if projection.d_weight is not None:
        rounded = projection.round_input(x).to(matrices.dtype).contiguous()
        write_weight_grad(projection.d_weight, dy, grouped(rounded))
    dx = x.new_empty(x.shape)
    project(grouped(dx), dy, matrices)
    return dx
