"""The usual layer, and the usual MoE block, each in one call and with the bits of its parts.

Weights push Python out of the caches, so with few tokens the calls cost as much as the work.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.attention import attend, items_for
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.experts import Block, block_for, block_of, mixture
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional
from lowroll.kernels.cpu.linear import product, project
from lowroll.kernels.cpu.packing import Operand, PackedWeight, opened
from lowroll.kernels.cpu.pages import pages_of, store_token
from lowroll.kernels.cpu.rounding import coded
from lowroll.kernels.cpu.routing import Method, choices, method_of
from lowroll.kernels.cpu.rowwise import normalize, rotate
from lowroll.kernels.cpu.threads import each
from lowroll.kernels.interface import DecoderLayer, ExpertWeights, LayerCache, PagedBatch
from lowroll.routing import Routing


@kernel
def _routed(
    x: Array, router: Operand, bias: Array, method: Method, block: Block
) -> tuple[Array, Array, Array]:
    ids, shares = choices(project(x, router), bias, method)
    out, hidden = mixture(x, ids, shares, block)
    return out, hidden, ids


def routed_experts(
    x: Tensor, router: PackedWeight, routing: Routing, bias: Tensor | None, block: ExpertWeights
) -> tuple[Tensor, Tensor]:
    """`linear`, `route` and `experts` on [1, T, K]. Also returns the ids."""
    values, method = array(x)[0], method_of(routing, router.strips.outputs, bias)
    assert values.shape[1] == router.strips.inputs
    router.show(values)
    given = router.operand, optional(bias), method, block_for(values, block)
    out, hidden, ids = _routed(values, *given)
    block.down.show(hidden)
    return torch.from_numpy(out[None]), torch.from_numpy(ids)


_Norm = tuple[Array, float]


@helper
def _normed(x: Array, norm: _Norm) -> Array:
    """A norm without a weight is none."""
    weight, epsilon = norm
    if not len(weight):
        return x
    out = np.empty(x.shape, np.float32)
    each(normalize, x.size // len(weight), (x.reshape(-1), weight, epsilon, out.reshape(-1)))
    return out


@helper
def _add_residual(y: Array, multiplier: float, x: Array) -> None:
    for i in range(0, x.size, LANES):
        scaled = simd.load(y, i, x.size - i) * simd.splat(multiplier)
        simd.store(y, i, simd.load(x, i, x.size - i) + scaled, x.size - i)


@kernel
def _layer(
    x: Array,
    angles: tuple[Array, Array],
    pages: Array,
    batch: tuple[Array, ...],
    norms: tuple[_Norm, ...],
    projections: tuple[Operand, ...],
    numbers: tuple[int, float, float],
    router: tuple[Operand, Array, Method],
    block: Block,
) -> tuple[Array, Array]:
    (positions, sequences, slots, tables), (dim, scale, multiplier) = batch, numbers
    (q, inputs), (k, _), (v, _) = (
        opened(projections[0]),
        opened(projections[1]),
        opened(projections[2]),
    )
    seen, tokens = coded(_normed(x, norms[0]), inputs), len(x)
    queries = _normed(product(seen, q), norms[1]).reshape(tokens, q.outputs // dim, dim)
    keys = _normed(product(seen, k), norms[2]).reshape(tokens, k.outputs // dim, dim)
    values = product(seen, v).reshape(keys.shape)
    for part in (queries, keys):
        each(rotate, tokens, (part, angles[0], angles[1], part))
    each(store_token, tokens, (pages, (1.0, 1.0), keys, values, slots))
    mixed, firsts, sinks = np.empty(queries.shape, np.float32), slots[:0], x[0, :0]
    context = (queries, pages, tables, sequences, positions, (scale, 1.0), firsts, sinks, mixed)
    each(attend, items_for(queries, pages), context)
    middle = project(mixed.reshape(tokens, q.outputs), projections[3])
    _add_residual(middle, multiplier, x)

    seen, (gate, bias, method) = _normed(middle, norms[3]), router
    if method[0]:
        ids, shares = choices(project(seen, gate), bias, method)
    else:
        ids, shares = np.empty((tokens, 1), np.int64), np.empty((tokens, 1), np.float32)
        for token in range(tokens):
            ids[token, 0], shares[token, 0] = 0, 1
    out, _ = mixture(seen, ids, shares, block)
    _add_residual(out, multiplier, middle)
    return out, ids


def decoder_layer(layer: DecoderLayer) -> Callable[..., tuple[Tensor, Tensor]]:
    """The function from a layer's input [1, T, K] to its output and its experts' ids.

    It holds the weights by their addresses, so it is good for as long as they are.
    """
    projections = tuple(each.operand for each in layer.projections)
    assert projections[0][1:] == projections[1][1:] == projections[2][1:]  # they round alike
    router = projections[0], optional(None), (0, *method_of(Routing(top_k=1), 1, None)[1:])
    if layer.routing:
        method = method_of(layer.routing, layer.router.strips.outputs, layer.bias)
        router = layer.router.operand, optional(layer.bias), method
    norms = tuple((optional(weight), epsilon) for weight, epsilon in layer.norms)
    numbers = layer.head_dim, float(layer.scale), float(layer.multiplier)
    fixed = norms, projections, numbers, router, block_of(layer.experts)

    def run(
        x: Tensor, angles: tuple[Tensor, Tensor], cache: LayerCache, batch: PagedBatch
    ) -> tuple[Tensor, Tensor]:
        values, cos, sin = array(x)[0], array(angles[0]), array(angles[1])
        assert values.shape == (len(cos), len(norms[0][0]))
        assert values.dtype == np.float32
        places = batch.positions, batch.sequences, batch.slots, batch.tables
        out, ids = _layer(values, (cos, sin), pages_of(cache), tuple(map(array, places)), *fixed)
        return torch.from_numpy(out[None]), torch.from_numpy(ids)

    return run
