"""Picking and summing rows, in a fixed order.

On a CPU that takes `index_add_`. On CUDA it adds atomically, and `index_put_` has a fixed order.
"""

from torch import Tensor


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return x[rows], with a gradient that is summed in a fixed order."""
    return x[rows] if x.is_cuda else x.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def sum_rows(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return `count` rows, each the sum of those of x that `rows` sends to it."""
    sums = x.new_zeros(count, *x.shape[1:])
    return (
        sums.index_put_((rows,), x, accumulate=True) if x.is_cuda else sums.index_add_(0, rows, x)
    )
