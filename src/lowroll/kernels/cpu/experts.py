"""The fused MoE kernel, in two passes: gather, multiply and activate; then multiply and combine.

A pair is a token with one of its experts. Pairs are sorted by expert, so each weight is read once.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.activations import InputRecipe, quantize_input
from lowroll.kernels.cpu.adapters import AdapterView, expand, shrink
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.gemm import alloc_sums, multiply_panel
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional
from lowroll.kernels.cpu.linear import num_chunks
from lowroll.kernels.cpu.operands import Operand, unpack
from lowroll.kernels.cpu.panels import PANEL, WeightView
from lowroll.kernels.cpu.routines import run_routine
from lowroll.kernels.cpu.threads import num_workers, parallel_for
from lowroll.kernels.interface import ActivationFunction, ExpertWeights

_IN_L2 = 2**18


class _Activation(NamedTuple):
    """The parameters of one formula that covers every gated activation function.

    It is min(silu(min(g, before), alpha), after) × (clamp(u, ±limit) + shift). With `gelu`,
    gelu_tanh takes the place of silu.
    """

    gated: bool
    gelu: bool
    alpha: float
    before: float
    after: float
    limit: float
    shift: float


_ActivationFields = tuple[bool, bool, float, float, float, float, float]
MoeArgs = tuple[tuple[Operand, ...], tuple[Array, ...], _ActivationFields]
"""A block as kernels take it: gate, up and down, their biases, and the activation function."""
_Projection = tuple[Array, WeightView, Array, AdapterView, Array]
"""What `quantize_input` gave and the weight, what `shrink` gave and the adapter, and the bias."""


@functools.cache
def _activation_fields(function: ActivationFunction) -> _ActivationFields:
    limit = float(function.limit)
    if function.name == "gpt_oss":
        return True, False, float(function.alpha), limit, math.inf, limit, 1.0
    return function.name != "relu2", function.name == "gelu_tanh", 1.0, math.inf, limit, limit, 0.0


@helper
def _project_panel(
    projection: _Projection,
    panel: int,
    next_panel: int,
    rows: Array,
    first: int,
    end: int,
    sums: Array,
) -> None:
    """Compute one panel's outputs for some pairs, whose inputs are these `rows`, in `sums`."""
    x, weight, inner, adapter, bias = projection
    multiply_panel(weight, panel, next_panel, x, rows[first:], end - first, sums)
    expand(adapter, weight.outputs, panel, next_panel, inner, first, end - first, sums)
    if len(bias):
        expert, left = panel // weight.panels, panel % weight.panels * PANEL
        count = min(PANEL, weight.outputs - left)
        for c in range(0, count, LANES):
            values = simd.load(bias, expert * weight.outputs + left + c, count - c)
            for at in range(c, (end - first) * PANEL, PANEL):
                simd.store(sums, at, simd.load(sums, at, LANES) + values, LANES)


@helper
def _sort_pairs(ids: Array, experts: int) -> tuple[Array, Array]:
    """Sort pairs [3, count] by expert, and cut them into chunks [count, 3] for the matmuls.

    A pair is its place in `ids`, its token and its own number, which are the rows of its input and
    of its hidden layer. A chunk is its expert, its first pair and their end.
    """
    tokens, top_k = ids.shape
    cursors = np.empty(experts, np.int64)
    pairs = np.empty((3, ids.size), np.int64)
    chunks = np.empty((ids.size, 3), np.int64)
    for expert in range(experts):
        cursors[expert] = 0
    for expert in ids.flat:
        if not 0 <= expert < experts:
            raise IndexError("an expert id is out of range")
        cursors[expert] += 1
    count = first = 0
    for expert in range(experts):
        rows, cursors[expert] = cursors[expert], first
        for left in range(num_chunks(rows), 0, -1):
            size = rows // left
            chunks[count, 0], chunks[count, 1], chunks[count, 2] = expert, first, first + size
            count = count + 1
            first = first + size
            rows = rows - size
    for token in range(tokens):
        for rank in range(top_k):
            pair = cursors[ids[token, rank]]
            pairs[0, pair], pairs[1, pair], pairs[2, pair] = token * top_k + rank, token, pair
            cursors[ids[token, rank]] += 1
    return pairs, chunks[:count]


@helper
def _activate(
    item: int,
    pairs: Array,
    chunks: Array,
    gate: _Projection,
    up: _Projection,
    act: _Activation,
    recipe: InputRecipe,
    hidden: Array,
) -> None:
    """Compute hidden[pair] = f(gate(x), up(x)), for one chunk and one panel of channels.

    Where the down projection's `recipe` allows, that is quantized at once.
    """
    panels, width = up[1].panels, up[1].outputs
    chunk, part = divmod(item, panels)
    expert, first, end = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
    left, right = part * PANEL, min(width, (part + 1) * PANEL)
    rows = end - first
    panel = expert * panels + part
    next_panel = panel + 1
    if right == width:
        next_panel = chunks[min(chunk + 1, len(chunks) - 1), 0] * panels
    gates, ups = alloc_sums(item), alloc_sums(item)
    if act.gated:
        _project_panel(gate, panel, next_panel, pairs[1], first, end, gates)
    _project_panel(up, panel, next_panel, pairs[1], first, end, ups)
    alpha, shift = simd.splat(act.alpha), simd.splat(act.shift)
    for pair in range(first, end):
        for c in range(left, right, LANES):
            at = (pair - first) * PANEL + c - left
            u = simd.load(ups, at, LANES)
            if act.gated:
                g = simd.clamp(simd.load(gates, at, LANES), -np.inf, act.before)
                g = simd.gelu_tanh(g) if act.gelu else simd.silu(g, alpha)
                g = simd.clamp(g, -np.inf, act.after)
                u = simd.clamp(u, -act.limit, act.limit) + shift
            else:
                g = u = simd.clamp(u, 0.0, np.inf)
            simd.store(ups, at, g * u, LANES)
    results, words = ups, PANEL
    if recipe.panel_words:
        run_routine(recipe.routine, (ups, rows * PANEL, recipe.static, gates))
        results, words = gates, recipe.panel_words
    count = min(words, hidden.shape[1] - part * words)
    for row in range(rows):
        at = (first + row) * hidden.shape[1] + part * words
        for c in range(0, count, LANES):
            # The last vector overlaps the one before it, if there is one.
            start = max(0, min(c, count - LANES))
            simd.store(hidden, at + start, simd.load(results, row * words + start, LANES), count)


@helper
def _combine(
    item: int,
    items: int,
    pairs: Array,
    chunks: Array,
    topk_weights: Array,
    projection: _Projection,
    out: Array,
) -> None:
    """Add weight × down(hidden[pair]) to out[token], for some panels of outputs and all experts.

    So no two threads write to one place, and each token's experts are added in the order of their
    ids.
    """
    down = projection[1]
    width = down.outputs
    sums = alloc_sums(item)
    start, stop = item * down.panels // items, (item + 1) * down.panels // items
    for token in range(len(out)):
        for c in range(start * PANEL, min(width, stop * PANEL), LANES):
            simd.store(out, token * width + c, simd.splat(0.0), width - c)
    for chunk in range(len(chunks)):
        expert, first, end = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        next_first = chunks[min(chunk + 1, len(chunks) - 1), 0] * down.panels + start
        for part in range(start, stop):
            left, right = part * PANEL, min(width, (part + 1) * PANEL)
            panel = expert * down.panels + part
            next_panel = panel + 1 if part + 1 < stop else next_first
            _project_panel(projection, panel, next_panel, pairs[2], first, end, sums)
            for pair in range(first, end):
                weight = simd.splat_at(topk_weights, pairs[0, pair])
                origin = pairs[1, pair] * width
                for c in range(left, right, LANES):
                    y = simd.load(sums, (pair - first) * PANEL + c - left, LANES)
                    total = simd.fma(weight, y, simd.load(out, origin + c, right - c))
                    simd.store(out, origin + c, total, right - c)


@kernel
def fused_moe(x: Array, ids: Array, topk_weights: Array, block: MoeArgs) -> tuple[Array, Array]:
    """Run each token's experts. Return their weighted sum, and what calibration observes."""
    operands, biases, act = block
    gate, gate_recipe, gate_lora = unpack(operands[0])
    up, up_recipe, up_lora = unpack(operands[1])
    down, down_recipe, down_lora = unpack(operands[2])
    pairs, chunks = _sort_pairs(ids, up.matrices)
    up_x = quantize_input(x, up_recipe)
    gate_x = up_x if operands[0][1] == operands[1][1] else quantize_input(x, gate_recipe)
    up_inner = shrink(x, pairs[1], chunks, up_lora)
    gate_inner = up_inner if gate_lora.a == up_lora.a else shrink(x, pairs[1], chunks, gate_lora)
    gating = gate_x, gate, gate_inner, gate_lora, biases[0]
    upward = up_x, up, up_inner, up_lora, biases[1]
    width = down_recipe.words if down_recipe.panel_words else up.outputs
    hidden = np.empty((ids.size, width), np.float32)
    first_pass = pairs, chunks, gating, upward, _Activation(*act), down_recipe, hidden
    parallel_for(_activate, len(chunks) * up.panels, first_pass)
    down_x = hidden if down_recipe.panel_words else quantize_input(hidden, down_recipe)
    downward = down_x, down, shrink(hidden, pairs[2], chunks, down_lora), down_lora, biases[2]
    out = np.empty(x.shape, np.float32)
    # Each item reads all of that. Unless it stays in L2, there are only enough to even out.
    items = min(down.panels, num_workers(down.panels) * (4 if down_x.nbytes < _IN_L2 else 2))
    parallel_for(_combine, items, (items, pairs, chunks, topk_weights, downward, out))
    return out, hidden


def moe_args(block: ExpertWeights) -> MoeArgs:
    """Convert a block's weights to the form that kernels take."""
    operands = (block.gate or block.up).operand, block.up.operand, block.down.operand
    return operands, tuple(map(optional, block.biases)), _activation_fields(block.function)


def observed_moe_args(x: Array, block: ExpertWeights) -> MoeArgs:
    """Check a block's input and let calibration observe it, then convert the block's weights."""
    assert x.shape[1] == block.up.view.inputs == block.down.view.outputs
    assert x.dtype == np.float32
    (block.gate or block.up).observe(x)
    block.up.observe(x)
    return moe_args(block)


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
    values = array(x)
    args = observed_moe_args(values, block)
    out, hidden = fused_moe(values, array(ids), array(weights.float()), args)
    block.down.observe(hidden)
    return torch.from_numpy(out)
