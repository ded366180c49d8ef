"""One kernel for every matmul: dense or grouped by expert, plain or with an activation.

Weights are the left operand and tokens the right. A tile always has as many weights, so the same
tensor-core instruction sums each output, along K in the same order. Only the number of tokens in
a tile follows the batch, and no token's sum can tell.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.interface import ActivationFunction
from lowroll.kernels.triton import operands, runtime
from lowroll.kernels.triton.numerics import E4M3, FP32, PLAIN, decode, dot, sigmoid
from lowroll.kernels.triton.operands import BLOCK_K, DeviceWeight, Operand
from lowroll.kernels.triton.runtime import arange64, ceil_div, pid64, power_of_two

OUTPUTS = 128
TOKEN_TILES = (16, 64)
_NONE, _SILU, _GPT_OSS, _RELU2 = map(tl.constexpr, range(4))
_FUNCTIONS = {"silu": 1, "clamped_silu": 1, "gpt_oss": 2, "relu2": 3}


@triton.jit
def _load_tile(
    operand: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    STEP: tl.constexpr,
    IN_FP8: tl.constexpr,
) -> tl.tensor:
    """Load a tile for the tensor cores: floats as they are, codes in FP8 or decoded to BF16."""
    values = operands.load_values(operand, rows, k, width, ELEMENT, STEP)
    if ELEMENT == PLAIN:
        return values
    elif IN_FP8:
        return values.to(tl.float8e4nv, bitcast=True)
    elif SCALE == FP32:
        return decode(values, ELEMENT).to(tl.bfloat16)
    else:
        fine = operands.load_fine(operand, rows, k, width, SCALE, STEP)
        return (decode(values, ELEMENT) * fine).to(tl.bfloat16)


@triton.jit
def _tile_matmul(
    args: tl.tuple,
    at: tl.tuple,
    height: tl.constexpr,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    QUANT: tl.constexpr,
    HAS_FP8: tl.constexpr,
    BIASED: tl.constexpr,
) -> tl.tensor:
    """Compute a tile [outputs, tokens] from `args`, which are a weight, an input and a bias.

    `at` is the matrix within the stack, the tile's rows of that matrix, and its rows of the input.
    With QUANT, the input is quantized to the weight's own ELEMENT and SCALE.
    """
    weight, x, bias = args
    matrix, outputs, tokens = at
    IN_FP8: tl.constexpr = HAS_FP8 and QUANT and SCALE == FP32
    # A step of plain floats is 128 bytes: it has to fit into shared memory several times over.
    BITS: tl.constexpr = weight[0].dtype.element_ty.primitive_bitwidth
    STEP: tl.constexpr = BLOCK_K if ELEMENT != PLAIN else 1024 // BITS
    rows = matrix * height + outputs
    zeros = tl.zeros((outputs.shape[0], tokens.shape[0]), tl.float32)
    total = zeros
    for k in range(0, width, STEP):
        a = _load_tile(weight, rows, k, width, ELEMENT, SCALE, STEP, IN_FP8)
        b = _load_tile(x, tokens, k, width, ELEMENT if QUANT else PLAIN, SCALE, STEP, IN_FP8)
        if SCALE == FP32:  # which also takes each step out of the FP8 units' short accumulators
            scales = operands.load_coarse(weight, matrix, outputs, k)[:, None]
            if QUANT:
                scales = scales * operands.load_coarse(x, tokens, 0, k)[None, :]
            total = tl.fma(dot(a, tl.trans(b), zeros), tl.broadcast_to(scales, zeros.shape), total)
        elif ELEMENT != PLAIN:
            # Decoded weights lie in registers. If a sum ran on through the tensor cores, Triton 3.6
            # would decode the next step into them while this one's wgmmas still read them. It folds
            # a plain addition back into the dot, but not this.
            total = tl.fma(dot(a, tl.trans(b), zeros), tl.full(zeros.shape, 1, tl.float32), total)
        else:
            total = dot(a, tl.trans(b), total)
    if SCALE == E4M3:
        total *= operands.load_coarse(weight, matrix, outputs, 0)[:, None]
        if QUANT:
            total *= operands.load_coarse(x, tokens, 0, 0)[None, :]
    if BIASED:
        total += tl.load(bias + rows)[:, None]
    return total


@triton.jit
def _activate(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr
) -> tl.tensor:
    """Apply a gated activation function. It clamps with `where`, which lets NaN through."""
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if FUNCTION == _GPT_OSS:
        gate = tl.where(gate > limit, limit, gate)
        return gate * sigmoid(alpha * gate) * (up + 1.0)
    else:
        gate = gate * sigmoid(gate)
        return tl.where(gate > limit, limit, gate) * up


@triton.jit(do_not_specialize=["pairs"])
def _matmul(
    out: tl.tensor,
    main: tl.tuple,
    gate: tl.tuple,
    order: tl.tensor,
    bounds: tl.tensor,
    pairs: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    TOP_K: tl.constexpr,
    FUNCTION: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    QUANT: tl.constexpr,
    BIASED: tl.constexpr,
    GATE_ELEMENT: tl.constexpr,
    GATE_SCALE: tl.constexpr,
    GATE_QUANT: tl.constexpr,
    GATE_BIASED: tl.constexpr,
) -> None:
    """Compute out[pair] = its matrix @ x[pair // TOP_K].

    Without `order`, pairs take the matrices in turn.
    """
    across = tl.cdiv(height, OUTPUTS)
    tile = pid64(0) // across
    outputs = arange64(pid64(0) % across * OUTPUTS, OUTPUTS)
    if order is None:
        matrix = tile % count
        first, end = tile // count * TOKENS, pairs // count
    else:
        experts = tl.arange(0, EXPERTS)
        starts = tl.load(bounds + experts, experts < count, 0)
        ends = tl.load(bounds + experts + 1, experts < count, 0)
        tiles = (ends - starts + (TOKENS - 1)) // TOKENS
        before = tl.cumsum(tiles, 0) - tiles
        matches = (before <= tile) & (tile < before + tiles)
        matrix = tl.sum(tl.where(matches, experts, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(matches, starts + (tile - before) * TOKENS, 0), 0)
        end = tl.sum(tl.where(matches, ends, 0), 0)
    if first < end:
        # Lanes past an edge repeat the last row, so that the inner loop needs no mask for them.
        offsets = arange64(first, TOKENS)
        own = tl.minimum(offsets, end - 1)
        rows = tl.minimum(outputs, height - 1)
        own = own * count + matrix if order is None else tl.load(order + own).to(tl.int64)
        at = (matrix, rows, own // TOP_K)
        result = _tile_matmul(main, at, height, width, ELEMENT, SCALE, QUANT, HAS_FP8, BIASED)
        if FUNCTION == _RELU2:
            result = tl.where(result < 0, 0.0, result * result)
        elif FUNCTION != _NONE:
            gates = _tile_matmul(
                gate, at, height, width, GATE_ELEMENT, GATE_SCALE, GATE_QUANT, HAS_FP8, GATE_BIASED
            )
            result = _activate(gates, result, limit, alpha, FUNCTION)
        mask = (outputs < height)[:, None] & (offsets < end)
        tl.store(out + own[None, :] * height + outputs[:, None], result, mask)


@dataclass(frozen=True)
class MatmulArgs:
    """A weight with its input, from `DeviceWeight.prepare_input`, and any bias [E, N]."""

    weight: DeviceWeight
    x: Operand
    bias: Tensor | None = None

    @property
    def memory(self) -> tuple[Any, ...]:
        """The kernel's runtime arguments. Without a bias, another tensor stands in for it."""
        bias = self.x.memory[0] if self.bias is None else self.bias.contiguous()
        return self.weight.operand.memory, self.x.memory, bias

    @property
    def kinds(self) -> tuple[int, int, bool, bool]:
        """The kernel's constants ELEMENT, SCALE, QUANT and BIASED."""
        own = self.weight.operand
        return own.element, own.scale, self.x.element != PLAIN.value, self.bias is not None


def multiply(
    main: MatmulArgs,
    dispatch: tuple[Tensor, Tensor] | None = None,
    gate: MatmulArgs | None = None,
    function: ActivationFunction | None = None,
) -> Tensor:
    """Launch a matmul to [pairs, N]. `dispatch` has the pairs by expert, and each one's start."""
    count, height, width = main.weight.operand.shape
    source = main.x.memory[0]
    pairs = len(dispatch[0]) if dispatch else len(source)
    out = source.new_empty(pairs, height, dtype=torch.float32)
    tokens = next((size for size in TOKEN_TILES if pairs <= size * count), TOKEN_TILES[-1])
    if dispatch:
        tiles = pairs // tokens + min(count, pairs)  # each expert may end in a partial tile
    else:
        tiles = ceil_div(pairs // count, tokens) * count
    grid = (tiles * ceil_div(height, OUTPUTS),)
    gate = gate or main  # the kernel takes a gate even where it reads none
    sm = runtime.capability(out.device)
    inputs = main.memory, gate.memory, *(dispatch or (None, None)), pairs
    limit_and_alpha = (float(function.limit), float(function.alpha)) if function else (0.0, 0.0)
    sizes = count, height, width, pairs // max(1, len(source))
    function_id = _FUNCTIONS[function.name] if function else _NONE.value
    constants = function_id, sm >= 89, OUTPUTS, tokens, power_of_two(count)
    arguments = *inputs, *limit_and_alpha, *sizes, *constants, *main.kinds, *gate.kinds
    stages = 4 if sm in (90, 100) else 2
    runtime.launch(_matmul, grid, out, *arguments, num_warps=8, num_stages=stages)
    return out


def linear(x: Tensor, weight: DeviceWeight) -> Tensor:
    count, height, width = weight.operand.shape
    args = MatmulArgs(weight, weight.prepare_input(x.reshape(len(x) * count, width)))
    # Not a view: layers add their bias in place, which autograd forbids on a Function's view.
    return multiply(args).resize_(len(x), count * height)
