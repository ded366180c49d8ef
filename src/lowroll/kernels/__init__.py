"""The operations that a model is made of, in each backend."""

from lowroll.kernels.inputs import ActivationQuantizer, StaticScale
from lowroll.kernels.interface import (
    KV_FORMATS,
    PAGE_SIZE,
    ActivationFunction,
    Backend,
    DecoderLayer,
    ExpertWeights,
    LayerCache,
    LowRank,
    PagedBatch,
    Weight,
)
from lowroll.kernels.ops import check_finite, check_tensor, quantize, route
from lowroll.kernels.selection import (
    Kernels,
    MoeBackend,
    Verdict,
    backend_for,
    choose_kernels,
    kernel_device,
    load_backend,
)
from lowroll.kernels.supports import LayerPrecision, MoeRequirements, Requirements, Supports
from lowroll.utils.devices import settle_cpu_math

settle_cpu_math()  # all that runs or trains a model imports this package first
