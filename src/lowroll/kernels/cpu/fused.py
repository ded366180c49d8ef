"""Llama-style layers, or a plain MoE block, in one call and with the bits of their parts.

Weights push Python out of the caches, so with few tokens the calls cost as much as the work.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.activations import quantize_input
from lowroll.kernels.cpu.attention import attend, num_items
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.experts import MoeArgs, fused_moe, moe_args, observed_moe_args
from lowroll.kernels.cpu.jit import Array, array, helper, inlined, kernel, optional
from lowroll.kernels.cpu.kv_cache import pages_of, store_token
from lowroll.kernels.cpu.linear import (
    Matmul,
    first_rows,
    multiply_chunk,
    num_chunks,
    prepare_matmul,
    project,
)
from lowroll.kernels.cpu.operands import Operand, unpack
from lowroll.kernels.cpu.packing import PackedWeight
from lowroll.kernels.cpu.routing import RoutingArgs, routing_args, select_experts
from lowroll.kernels.cpu.rowwise import normalize, rotate
from lowroll.kernels.cpu.tables import array_at, read_row, table_of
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
def _multiply_any(item: int, indices: Array, matmuls: tuple[Matmul, ...]) -> None:
    """Do one work item of several matmuls, whose items follow each other."""
    which, chunks = 0, num_chunks(len(indices))
    while item >= chunks * matmuls[which][1].panels:
        item, which = item - chunks * matmuls[which][1].panels, which + 1
    multiply_chunk(item, indices, matmuls[which])


@helper
def _project_all(x: Array, operands: tuple[Operand, ...]) -> tuple[Array, Array, Array]:
    """Multiply by q, k and v in one loop, with one quantized input for those that take it alike."""
    first, second, third = unpack(operands[0])[1], unpack(operands[1])[1], unpack(operands[2])[1]
    shared = quantize_input(x, first)
    q = prepare_matmul(x, shared, operands[0])
    k = prepare_matmul(x, shared if second == first else quantize_input(x, second), operands[1])
    v = prepare_matmul(x, shared if third == first else quantize_input(x, third), operands[2])
    items = num_chunks(len(x)) * (q[1].panels + k[1].panels + v[1].panels)
    parallel_for(_multiply_any, items, (first_rows(len(x), q[1].matrices), (q, k, v)))
    return q[-1], k[-1], v[-1]


@helper
def _rotate_and_store(
    token: int, qkv: tuple[Array, ...], angles: tuple[Array, Array], pages: Array, slots: Array
) -> None:
    for part in qkv[:2]:
        rotate(token, part, angles[0], angles[1], part)
    store_token(token, pages, (1.0, 1.0), qkv[1], qkv[2], slots)


_LayerArgs = tuple[
    tuple[_Norm, ...],
    tuple[Operand, ...],
    tuple[int, float, float],
    tuple[Operand, Array, RoutingArgs],
    MoeArgs,
]
"""A layer's norms, projections, scalars, router and experts."""


@inlined
def _decoder_layer(
    x: Array, angles: tuple[Array, Array], pages: Array, batch: tuple[Array, ...], layer: _LayerArgs
) -> tuple[Array, Array]:
    """Run attention and then the MLP or experts, each with its norm and residual."""
    positions, sequences, slots, tables = batch
    norms, projections, (dim, scale, multiplier), router, block = layer
    tokens = len(x)
    q, k, v = _project_all(_rms_norm(x, norms[0]), projections[:3])
    queries = _rms_norm(q, norms[1]).reshape(tokens, q.shape[1] // dim, dim)
    keys = _rms_norm(k, norms[2]).reshape(tokens, k.shape[1] // dim, dim)
    values = v.reshape(keys.shape)
    parallel_for(_rotate_and_store, tokens, ((queries, keys, values), angles, pages, slots))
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


@kernel
def _decoder_layers(
    x: Array,
    angles: tuple[Array, Array],
    caches: tuple[Array, Array],
    batch: tuple[Array, ...],
    layers: tuple[Array, _LayerArgs],
    topk_ids: Array,
) -> Array:
    """Run the layers in a table. They and their caches come with the first, as a pattern."""
    for index in range(len(topk_ids)):
        pages, layer = array_at(caches[0][index], caches[1]), read_row(layers[0][index], layers[1])
        x, ids = _decoder_layer(x, angles, pages, batch, layer)
        for token in range(len(ids)):
            for rank in range(ids.shape[1]):
                topk_ids[index, token, rank] = ids[token, rank]
    return x


def _layer_args(layer: DecoderLayer) -> _LayerArgs:
    projections = tuple(weight.operand for weight in layer.projections)
    # A dense MLP has a top_k of 0, and stand-ins of the right types for the rest.
    router = projections[0], optional(None), (0, *routing_args(Routing(top_k=1), 1, None)[1:])
    if layer.routing:
        method = routing_args(layer.routing, layer.router.view.outputs, layer.bias)
        router = layer.router.operand, optional(layer.bias), method
    norms = tuple((optional(weight), epsilon) for weight, epsilon in layer.norms)
    scalars = layer.head_dim, float(layer.scale), float(layer.multiplier)
    return norms, projections, scalars, router, moe_args(layer.experts)


def decoder_layers(layers: Sequence[DecoderLayer]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Bind layers, as a function from their input [1, T, K] to their output and experts' ids.

    It holds the weights by their addresses, so it is good for as long as they are.
    """
    bound = [_layer_args(layer) for layer in layers]
    table = table_of(bound)
    top_k = max(layer.routing.top_k if layer.routing else 1 for layer in layers)

    def run(
        x: Tensor, angles: tuple[Tensor, Tensor], pages: Sequence[Tensor], batch: PagedBatch
    ) -> tuple[Tensor, Tensor]:
        values = array(x)[0]
        cos, sin = array(angles[0]), array(angles[1])
        assert values.shape == (len(cos), len(bound[0][0][0][0]))
        assert values.dtype == np.float32
        caches = np.array([each.data_ptr() for each in pages]), pages_of(LayerCache(pages[0]))
        indices = batch.positions, batch.sequences, batch.slots, batch.block_tables
        ids = np.empty((len(bound), len(values), top_k), np.int64)
        arrays = tuple(map(array, indices))
        out = _decoder_layers(values, (cos, sin), caches, arrays, (table, bound[0]), ids)
        return torch.from_numpy(out[None]), torch.from_numpy(ids)

    return run
