"""The operations that a model is made of, in each backend."""

from lowroll.kernels.interface import PAGE, Backend, Cache, PagedBatch, Weight
from lowroll.kernels.quantizing import check_finite, check_tensor, quantize
from lowroll.kernels.selection import select_backend

__all__ = [
    "PAGE",
    "Backend",
    "Cache",
    "PagedBatch",
    "Weight",
    "check_finite",
    "check_tensor",
    "quantize",
    "select_backend",
]
