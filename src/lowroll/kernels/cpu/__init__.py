"""Numba kernels with explicit vectors and threads, compiled for the host at their first call."""

from lowroll.kernels.cpu.activations import round_inputs
from lowroll.kernels.cpu.attention import attention
from lowroll.kernels.cpu.attention_gradients import attention_gradients
from lowroll.kernels.cpu.experts import experts
from lowroll.kernels.cpu.fused import can_route, decoder_layers, routed_experts
from lowroll.kernels.cpu.kv_cache import page_shape, write_kv
from lowroll.kernels.cpu.linear import linear, linears
from lowroll.kernels.cpu.packing import allocate
from lowroll.kernels.cpu.quantize import amax, quantize
from lowroll.kernels.cpu.recurrent import convolve, scan
from lowroll.kernels.cpu.routing import route
from lowroll.kernels.cpu.rowwise import layer_norm, pointwise, rms_norm, rotary
from lowroll.kernels.cpu.sampling import log_softmax, sample
