"""Every kernel in plain PyTorch: the specification, not a way to run fast.

Sums are taken in float64 and rounded once, which puts torch's choice of summation order some
eight digits below what fp32 can show.
"""

from lowroll.kernels.reference.attention import attention, page_shape, write_kv
from lowroll.kernels.reference.linear import allocate, experts, linear, linears
from lowroll.kernels.reference.quantize import amax, quantize, round_inputs
from lowroll.kernels.reference.recurrent import convolve, scan
from lowroll.kernels.reference.routing import route
from lowroll.kernels.reference.rowwise import layer_norm, pointwise, rms_norm, rotary
from lowroll.kernels.reference.sampling import log_softmax, sample
