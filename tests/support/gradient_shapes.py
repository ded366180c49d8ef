"""Launches of every kernel of the backward pass at real shapes, on tensors that take no memory."""

import torch

from lowroll import Routing
from lowroll.formats import Scheme
from lowroll.kernels import ActivationFunction, ExpertWeights, PagedBatch, triton
from lowroll.kernels.gradients import Projection, TreeAttention
from lowroll.kernels.triton import backward

TOKENS = 2048


def _projection(shape, storage, transposed=False, biased=False):
    count, height, width = shape
    dtype = torch.float32 if storage is torch.float32 else torch.bfloat16
    d_weight = torch.empty((count, width, height) if transposed else shape, dtype=dtype)
    biases = [torch.empty(count, height)] * 2 if biased else []
    d_weight = d_weight.mT if transposed else d_weight
    return Projection(triton.allocate(shape, storage), None, d_weight, *biases)


def linear(count, height, width, storage):
    dy, x = torch.empty(TOKENS, count * height), torch.empty(TOKENS, count * width)
    backward.linear(dy, x, _projection((count, height, width), storage))


def experts(count, inner, hidden, top_k, function="silu", **layout):
    shapes = [(count, inner, hidden)] * 2 + [(count, hidden, inner)]
    gate, up, down = (_projection(shape, Scheme(), **layout) for shape in shapes)
    gate = None if function == "relu2" else gate
    block = ExpertWeights(gate, up, down, ActivationFunction(function))
    x, weights = torch.empty(TOKENS, hidden), torch.empty(TOKENS, top_k)
    backward.experts(x, x, weights.long(), weights, block)


def attention(heads, kv_heads, size, kv_dtype=torch.bfloat16, window=False, sinks=False):
    index = torch.empty(TOKENS, dtype=torch.int64)
    batch = PagedBatch(index, index, index, index[None])
    window_start = index if window else None
    tree = TreeAttention(batch, index[None], index, kv_dtype, (1.0, 1.0), 0.1, window_start)
    q, k = torch.empty(TOKENS, heads, size), torch.empty(TOKENS, kv_heads, size)
    backward.attention(tree, q, q, q, k, k, torch.empty(heads) if sinks else None)


def norm(*shape):
    x = torch.empty(TOKENS, *shape)
    backward.rms_norm(x, x, torch.empty(shape[-1]), 1e-6)


def route(count, **routing):
    dy = torch.empty(TOKENS, 8)
    backward.route(dy, torch.empty(TOKENS, count), dy.long(), Routing(top_k=8, **routing))


def launch_qwen3_30b():
    """Launch the backward pass of Qwen3-30B-A3B, with a BF16 and with an FP8 cache."""
    with torch.device("meta"):
        linear(1, 4096, 2048, Scheme())
        linear(1, 151936, 2048, torch.bfloat16)
        linear(1, 128, 2048, torch.float32)
        experts(128, 768, 2048, 8)
        attention(32, 4, 128)
        attention(32, 4, 128, torch.uint8)
        norm(2048)
        norm(32, 128)
        route(128, renormalize=True)


def launch_other_families():
    """Launch what gpt-oss, DeepSeek-V3, Nemotron-H, Mixtral and Qwen3.5 add to that."""
    with torch.device("meta"):
        experts(32, 2880, 2880, 4, "gpt_oss", transposed=True, biased=True)
        attention(64, 8, 64, window=True, sinks=True)
        linear(128, 512, 128, torch.bfloat16)
        norm(7168)
        route(256, scoring="sigmoid", renormalize=True)
        experts(128, 1856, 2688, 6, "relu2")
        attention(32, 8, 128, window=True)
        attention(16, 2, 256)
        linear(1, 1, 2048, torch.bfloat16)


def launch_gemma_and_phi():
    """Launch what Gemma 4 and Phi-MoE add to those."""
    with torch.device("meta"):
        experts(128, 704, 2816, 8, "gelu_tanh")
        attention(16, 8, 256, window=True)
        x, vector = torch.empty(TOKENS, 4096), torch.empty(4096)
        backward.layer_norm(x, x, vector, vector, 1e-5)
        route(16, scoring="sparsemixer", jitter=0.01)
