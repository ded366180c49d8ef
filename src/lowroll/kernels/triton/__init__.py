"""Triton kernels for NVIDIA GPUs from sm_80 on. With TRITON_INTERPRET=1 they run on a CPU.

No operation waits for the device or copies to it, so a whole step can be captured in a CUDA graph.
"""

from lowroll.kernels.reference.attention import page_shape
from lowroll.kernels.triton import backward
from lowroll.kernels.triton.attention import attention
from lowroll.kernels.triton.experts import experts
from lowroll.kernels.triton.kv_cache import write_kv
from lowroll.kernels.triton.matmul import linear, linears
from lowroll.kernels.triton.quantize import amax, quantize
from lowroll.kernels.triton.recurrent import convolve, scan
from lowroll.kernels.triton.routing import route
from lowroll.kernels.triton.rowwise import layer_norm, pointwise, rms_norm, rotary
from lowroll.kernels.triton.sampling import log_softmax, sample
from lowroll.kernels.triton.weights import allocate, round_inputs
