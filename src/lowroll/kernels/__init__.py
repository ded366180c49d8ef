"""The operations that a model is made of, in each backend."""

from lowroll.kernels.inputs import Rounding, StaticScale
from lowroll.kernels.interface import (
    KV_FORMATS,
    PAGE,
    Backend,
    Cache,
    Experts,
    Function,
    PagedBatch,
    PlainLayer,
    Weight,
)
from lowroll.kernels.quantizing import check_finite, check_tensor, quantize, quantizing_backend
from lowroll.kernels.routes import route
from lowroll.kernels.selection import Kernels, MoeBackend, Verdict, choose_kernels, select_backend
from lowroll.kernels.supports import MoeNeeds, Needs, Precision, Supports
from lowroll.utils.devices import settle_cpu_math

__all__ = [
    "KV_FORMATS",
    "PAGE",
    "Backend",
    "Cache",
    "Experts",
    "Function",
    "Kernels",
    "MoeBackend",
    "MoeNeeds",
    "Needs",
    "PagedBatch",
    "PlainLayer",
    "Precision",
    "Rounding",
    "StaticScale",
    "Supports",
    "Verdict",
    "Weight",
    "check_finite",
    "check_tensor",
    "choose_kernels",
    "quantize",
    "quantizing_backend",
    "route",
    "select_backend",
]

settle_cpu_math()  # all that runs or trains a model imports this package first
