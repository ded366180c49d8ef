"""The Triton backend's `GradientKernels`. Nothing is summed atomically."""

from lowroll.kernels.triton.backward.attention import attention, supports_attention
from lowroll.kernels.triton.backward.experts import experts
from lowroll.kernels.triton.backward.matmul import linear
from lowroll.kernels.triton.backward.norm import layer_norm, rms_norm
from lowroll.kernels.triton.backward.routing import route
