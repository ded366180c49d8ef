"""A Llama-style layer and a plain MoE block, each in one call and with the bits of its parts.

Weights push Python out of the caches, so with few tokens the calls cost as much as the work.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.activations import quantize_input
from lowroll.kernels.cpu.attention import attend, num_items
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.experts import MoeArgs, fused_moe, moe_args, observed_moe_args
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional
from lowroll.kernels.cpu.kv_cache import pages_of, store_token
from lowroll.kernels.cpu.linear import matmul, project
from lowroll.kernels.cpu.packing import Operand, PackedWeight, unpack
from lowroll.kernels.cpu.routing import RoutingArgs, routing_args, select_experts
from lowroll.kernels.cpu.rowwise import normalize, rotate
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.interface import DecoderLayer, ExpertWeights, LayerCache, PagedBatch
from lowroll.routing import Routing


def can_route(routing: Routing) -> bool:
    """Say whether the calls compute a routing. sparsemixer's weights have a kernel of their own."""
    return not routing.is_sparsemixer


@kernel
def _routed_experts(
    x: Array, router: Operand, bias: Array, method: RoutingArgs, block: MoeArgs
) -> tuple[Array, Array, Array]:
    ids, topk_weights = select_experts(project(x, router), bias, method)
    out, hidden = fused_moe(x, ids, topk_weights, block)
    return out, hidden, ids


def routed_experts(
    x: Tensor, router: PackedWeight, routing: Routing, bias: Tensor | None, block: ExpertWeights
) -> tuple[Tensor, Tensor]:
    """Run `linear`, `route` and `experts` on [1, T, K]. Return the result and the ids."""
    values = array(x)[0]
    method = routing_args(routing, router.view.outputs, bias)
    assert values.shape[1] == router.view.inputs
    router.observe(values)
    experts = observed_moe_args(values, block)
    out, hidden, ids = _routed_experts(values, router.operand, optional(bias), method, experts)
    block.down.observe(hidden)
    return torch.from_numpy(out[None]), torch.from_numpy(ids)


_Norm = tuple[Array, float]


@helper
def _rms_norm(x: Array, norm: _Norm) -> Array:
    """Normalize `x`, or return it as it is if the norm has no weight."""
    weight, epsilon = norm
    if not len(weight):
        return x
    out = np.empty(x.shape, np.float32)
    rows = x.size // len(weight)
    parallel_for(normalize, rows, (x.reshape(-1), weight, epsilon, out.reshape(-1)))
    return out


@helper
def _add_residual(y: Array, multiplier: float, x: Array) -> None:
    """Compute y = x + multiplier × y, in place."""
    for i in range(0, x.size, LANES):
        scaled = simd.load(y, i, x.size - i) * simd.splat(multiplier)
        simd.store(y, i, simd.load(x, i, x.size - i) + scaled, x.size - i)


@helper
def _project_all(x: Array, operands: tuple[Operand, ...]) -> tuple[Array, Array, Array]:
    """Multiply by q, k and v, with one quantized input for those that take it alike."""
    (q, first), (k, second), (v, third) = (
        unpack(operands[0]),
        unpack(operands[1]),
        unpack(operands[2]),
    )
    shared = quantize_input(x, first)
    for_k = shared if second == first else quantize_input(x, second)
    for_v = shared if third == first else quantize_input(x, third)
    return matmul(shared, q), matmul(for_k, k), matmul(for_v, v)


@kernel
def _decoder_layer(
    x: Array,
    angles: tuple[Array, Array],
    pages: Array,
    batch: tuple[Array, ...],
    norms: tuple[_Norm, ...],
    projections: tuple[Operand, ...],
    scalars: tuple[int, float, float],
    router: tuple[Operand, Array, RoutingArgs],
    block: MoeArgs,
) -> tuple[Array, Array]:
    """Run attention and then the MLP or experts, each with its norm and residual."""
    positions, sequences, slots, tables = batch
    dim, scale, multiplier = scalars
    tokens = len(x)
    q, k, v = _project_all(_rms_norm(x, norms[0]), projections[:3])
    queries = _rms_norm(q, norms[1]).reshape(tokens, q.shape[1] // dim, dim)
    keys = _rms_norm(k, norms[2]).reshape(tokens, k.shape[1] // dim, dim)
    values = v.reshape(keys.shape)
    for part in (queries, keys):
        parallel_for(rotate, tokens, (part, angles[0], angles[1], part))
    parallel_for(store_token, tokens, (pages, (1.0, 1.0), keys, values, slots))
    out = np.empty(queries.shape, np.float32)
    no_window, no_sinks = slots[:0], x[0, :0]
    context = queries, pages, tables, sequences, positions, (scale, 1.0), no_window, no_sinks, out
    parallel_for(attend, num_items(queries, pages), context)
    middle = project(out.reshape(q.shape), projections[3])
    _add_residual(middle, multiplier, x)

    normed = _rms_norm(middle, norms[3])
    gate, bias, method = router
    if method[0]:
        ids, topk_weights = select_experts(project(normed, gate), bias, method)
    else:
        ids, topk_weights = np.empty((tokens, 1), np.int64), np.empty((tokens, 1), np.float32)
        for token in range(tokens):
            ids[token, 0], topk_weights[token, 0] = 0, 1
    y, _ = fused_moe(normed, ids, topk_weights, block)
    _add_residual(y, multiplier, middle)
    return y, ids


def decoder_layer(layer: DecoderLayer) -> Callable[..., tuple[Tensor, Tensor]]:
    """Bind a layer, as a function from its input [1, T, K] to its output and its experts' ids.

    It holds the weights by their addresses, so it is good for as long as they are.
    """
    projections = tuple(weight.operand for weight in layer.projections)
    # A dense MLP has a top_k of 0, and stand-ins of the right types for the rest.
    router = projections[0], optional(None), (0, *routing_args(Routing(top_k=1), 1, None)[1:])
    if layer.routing:
        method = routing_args(layer.routing, layer.router.view.outputs, layer.bias)
        router = layer.router.operand, optional(layer.bias), method
    norms = tuple((optional(weight), epsilon) for weight, epsilon in layer.norms)
    scalars = layer.head_dim, float(layer.scale), float(layer.multiplier)
    fixed = norms, projections, scalars, router, moe_args(layer.experts)

    def run(
        x: Tensor, angles: tuple[Tensor, Tensor], cache: LayerCache, batch: PagedBatch
    ) -> tuple[Tensor, Tensor]:
        values = array(x)[0]
        cos, sin = array(angles[0]), array(angles[1])
        assert values.shape == (len(cos), len(norms[0][0]))
        assert values.dtype == np.float32
        indices = batch.positions, batch.sequences, batch.slots, batch.block_tables
        arrays = tuple(map(array, indices))
        out, ids = _decoder_layer(values, (cos, sin), pages_of(cache), arrays, *fixed)
        return torch.from_numpy(out[None]), torch.from_numpy(ids)

    return run
