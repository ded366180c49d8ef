"""Each half of the usual layer in one call, with the bits of its parts.

Weights push Python out of the caches, so with few tokens the calls cost as much as the work.
"""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu.attention import attend, pages_of, store_token
from lowroll.kernels.cpu.experts import Block, block_for, mixture
from lowroll.kernels.cpu.jit import Array, array, kernel, optional
from lowroll.kernels.cpu.linear import product, project
from lowroll.kernels.cpu.packing import Operand, PackedWeight, opened
from lowroll.kernels.cpu.rounding import rounded
from lowroll.kernels.cpu.routing import Method, choices, method_of
from lowroll.kernels.cpu.rowwise import rotate
from lowroll.kernels.cpu.threads import each
from lowroll.kernels.interface import Cache, Experts, PagedBatch
from lowroll.routing import Routing


@kernel
def _routed(
    x: Array, router: Operand, bias: Array, method: Method, block: Block
) -> tuple[Array, Array, Array]:
    ids, shares = choices(project(x, router), bias, method)
    out, hidden = mixture(x, ids, shares, block)
    return out, hidden, ids


def routed_experts(
    x: Tensor, router: PackedWeight, routing: Routing, bias: Tensor | None, block: Experts
) -> tuple[Tensor, Tensor]:
    """`linear`, `route` and `experts` on [1, T, K]. Also returns the ids."""
    values, method = array(x)[0], method_of(routing, router.strips.outputs, bias)
    assert values.shape[1] == router.strips.inputs
    router.show(values)
    given = router.operand, optional(bias), method, block_for(values, block)
    out, hidden, ids = _routed(values, *given)
    block.down.show(hidden)
    return torch.from_numpy(out[None]), torch.from_numpy(ids)


@kernel
def _attended(
    x: Array,
    operands: tuple[Operand, ...],
    dim: int,
    angles: tuple[Array, Array],
    pages: Array,
    scale: float,
    batch: tuple[Array, Array, Array, Array],
) -> tuple[Array, Array]:
    """Also returns the input of the last projection."""
    (cos, sin), (positions, sequences, slots, tables), tokens = angles, batch, len(x)
    (q, inputs), (o, for_last) = opened(operands[0]), opened(operands[3])
    (k, _), (v, _), seen = opened(operands[1]), opened(operands[2]), rounded(x, inputs)
    queries = product(seen, q).reshape(tokens, q.outputs // dim, dim)
    keys = product(seen, k).reshape(tokens, k.outputs // dim, dim)
    values = product(seen, v).reshape(keys.shape)
    for part in (queries, keys):
        each(rotate, tokens, (part, cos, sin, part))
    each(store_token, tokens, (pages, (1.0, 1.0), keys, values, slots))
    mixed, firsts, sinks = np.empty(queries.shape, np.float32), slots[:0], x[0, :0]
    context = (queries, pages, tables, sequences, positions, (scale, 1.0), firsts, sinks, mixed)
    each(attend, tokens * keys.shape[1], context)
    rows = mixed.reshape(tokens, q.outputs)
    return product(rounded(rows, for_last), o), rows


def plain_attention(
    x: Tensor,
    projections: list[PackedWeight],
    dim: int,
    angles: tuple[Tensor, Tensor],
    cache: Cache,
    batch: PagedBatch,
    scale: float,
) -> Tensor | None:
    """Llama's, on [1, T, K]. None unless queries, keys and values round their input alike."""
    values, (q, k, v, o) = array(x)[0], projections
    operands = q.operand, k.operand, v.operand, o.operand
    if not operands[0][1:] == operands[1][1:] == operands[2][1:]:
        return None
    cos, sin = array(angles[0]), array(angles[1])
    assert values.shape[1] == q.strips.inputs
    assert values.dtype == np.float32
    assert cos.shape == sin.shape == (len(values), min(cos.shape[1], dim // 2))
    places = array(batch.positions), array(batch.sequences), array(batch.slots), array(batch.tables)
    assert not cache.is_fp8
    out, mixed = _attended(values, operands, dim, (cos, sin), pages_of(cache), scale, places)
    for weight, seen in ((q, values), (k, values), (v, values), (o, mixed)):
        weight.show(seen)
    return torch.from_numpy(out[None])
