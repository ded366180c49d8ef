"""One kernel for every matrix product: dense or by expert, plain or with an activation.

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
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numbers import (
    E4M3,
    FP32,
    PLAIN,
    decode,
    dot,
    lanes,
    program,
    sigmoid,
)
from lowroll.kernels.triton.operands import (
    DEPTH,
    DeviceWeight,
    Operand,
    load_coarse,
    load_fine,
    load_values,
)
from lowroll.kernels.triton.runtime import ceil_div, power_of_two

OUTPUTS = 128
TOKEN_TILES = (16, 64)
_NONE, _SILU, _GPT_OSS, _RELU2 = map(tl.constexpr, range(4))
_FUNCTIONS = {"silu": 1, "clamped_silu": 1, "gpt_oss": 2, "relu2": 3}


@triton.jit
def _tile(
    operand: tl.tuple,
    rows: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    STEP: tl.constexpr,
    IN_FP8: tl.constexpr,
) -> tl.tensor:
    """As tensor cores take it: floats as they are, and codes in FP8 or decoded to BF16."""
    values = load_values(operand, rows, k, width, ELEMENT, STEP)
    if ELEMENT == PLAIN:
        return values
    elif IN_FP8:
        return values.to(tl.float8e4nv, bitcast=True)
    elif SCALE == FP32:
        return decode(values, ELEMENT).to(tl.bfloat16)
    else:
        fine = load_fine(operand, rows, k, width, SCALE, STEP)
        return (decode(values, ELEMENT) * fine).to(tl.bfloat16)


@triton.jit
def _product(
    side: tl.tuple,
    matrix: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    ROUNDED: tl.constexpr,
    HAS_FP8: tl.constexpr,
    BIASED: tl.constexpr,
) -> tl.tensor:
    """[outputs, tokens], for a `side` of weight, input and bias. A ROUNDED input is of its kind."""
    weight, x, bias = side
    IN_FP8: tl.constexpr = HAS_FP8 and ROUNDED and SCALE == FP32
    # Bytes in a step, which has to fit into shared memory several times over.
    STEP: tl.constexpr = (
        DEPTH if ELEMENT != PLAIN else 1024 // weight[0].dtype.element_ty.primitive_bitwidth
    )
    rows, zeros = (
        matrix * height + outputs,
        tl.zeros((outputs.shape[0], tokens.shape[0]), tl.float32),
    )
    total = zeros
    for k in range(0, width, STEP):
        a = _tile(weight, rows, k, width, ELEMENT, SCALE, STEP, IN_FP8)
        b = _tile(x, tokens, k, width, ELEMENT if ROUNDED else PLAIN, SCALE, STEP, IN_FP8)
        if SCALE == FP32:  # which also takes each step out of the FP8 units' short accumulators
            scales = load_coarse(weight, matrix, outputs, k)[:, None]
            if ROUNDED:
                scales = scales * load_coarse(x, tokens, 0, k)[None, :]
            total = tl.fma(dot(a, tl.trans(b), zeros), tl.broadcast_to(scales, zeros.shape), total)
        elif ELEMENT != PLAIN:
            # Decoded weights lie in registers. If a sum ran on through the tensor cores, Triton 3.6
            # would decode the next step into them while this one's wgmmas still read them. It folds
            # a plain addition back into the product, but not this.
            total = tl.fma(dot(a, tl.trans(b), zeros), tl.full(zeros.shape, 1, tl.float32), total)
        else:
            total = dot(a, tl.trans(b), total)
    if SCALE == E4M3:
        total *= load_coarse(weight, matrix, outputs, 0)[:, None]
        if ROUNDED:
            total *= load_coarse(x, tokens, 0, 0)[None, :]
    if BIASED:
        total += tl.load(bias + rows)[:, None]
    return total


@triton.jit
def _activated(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr
) -> tl.tensor:
    """Written with `where`, which unlike `minimum` lets NaN through."""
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
    FAN: tl.constexpr,
    FUNCTION: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    ROUNDED: tl.constexpr,
    BIASED: tl.constexpr,
    GATE_ELEMENT: tl.constexpr,
    GATE_SCALE: tl.constexpr,
    GATE_ROUNDED: tl.constexpr,
    GATE_BIASED: tl.constexpr,
) -> None:
    """out[pair] = its matrix @ x[pair // FAN]. Without `order`, pairs take the matrices in turn."""
    across = tl.cdiv(height, OUTPUTS)
    tile, outputs = program(0) // across, lanes(program(0) % across * OUTPUTS, OUTPUTS)
    if order is None:
        matrix = tile % count
        first, end = tile // count * TOKENS, pairs // count
    else:
        experts = tl.arange(0, EXPERTS)
        starts = tl.load(bounds + experts, experts < count, 0)
        ends = tl.load(bounds + experts + 1, experts < count, 0)
        tiles = (ends - starts + (TOKENS - 1)) // TOKENS
        before = tl.cumsum(tiles, 0) - tiles
        mine = (before <= tile) & (tile < before + tiles)
        matrix = tl.sum(tl.where(mine, experts, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(mine, starts + (tile - before) * TOKENS, 0), 0)
        end = tl.sum(tl.where(mine, ends, 0), 0)
    if first < end:
        # Lanes past an edge repeat the last row, so that the inner loop needs no mask for them.
        places = lanes(first, TOKENS)
        own, rows = tl.minimum(places, end - 1), tl.minimum(outputs, height - 1)
        own = own * count + matrix if order is None else tl.load(order + own).to(tl.int64)
        tokens = own // FAN
        result = _product(
            main, matrix, rows, tokens, height, width, ELEMENT, SCALE, ROUNDED, HAS_FP8, BIASED
        )
        if FUNCTION == _RELU2:
            result = tl.where(result < 0, 0.0, result * result)
        elif FUNCTION != _NONE:
            gates = _product(
                gate,
                matrix,
                rows,
                tokens,
                height,
                width,
                GATE_ELEMENT,
                GATE_SCALE,
                GATE_ROUNDED,
                HAS_FP8,
                GATE_BIASED,
            )
            result = _activated(gates, result, limit, alpha, FUNCTION)
        inside = (outputs < height)[:, None] & (places < end)
        tl.store(out + own[None, :] * height + outputs[:, None], result, inside)


@dataclass(frozen=True)
class Side:
    """A weight with its input, from `DeviceWeight.prepared`, and any bias [E, N]."""

    weight: DeviceWeight
    x: Operand
    bias: Tensor | None = None

    @property
    def memory(self) -> tuple[Any, ...]:
        bias = self.x.memory[0] if self.bias is None else self.bias.contiguous()
        return self.weight.operand.memory, self.x.memory, bias

    @property
    def kinds(self) -> tuple[int, int, bool, bool]:
        own = self.weight.operand
        return own.element, own.scale, self.x.element != PLAIN.value, self.bias is not None


def multiply(
    main: Side,
    dispatch: tuple[Tensor, Tensor] | None = None,
    gate: Side | None = None,
    function: ActivationFunction | None = None,
) -> Tensor:
    """[pairs, N]. `dispatch` lists the pairs by expert, and where each expert's begin."""
    (count, height, width), source = main.weight.operand.shape, main.x.memory[0]
    pairs = len(dispatch[0]) if dispatch else len(source)
    out = source.new_empty(pairs, height, dtype=torch.float32)
    tokens = next((size for size in TOKEN_TILES if pairs <= size * count), TOKEN_TILES[-1])
    tiles = (
        pairs // tokens + min(count, pairs)
        if dispatch
        else ceil_div(pairs // count, tokens) * count
    )
    runtime.launch(
        _matmul,
        (tiles * ceil_div(height, OUTPUTS),),
        out,
        *(main.memory, (gate or main).memory, *(dispatch or (None, None)), pairs),
        *((float(function.limit), float(function.alpha)) if function else (0.0, 0.0)),
        *(count, height, width, pairs // max(1, len(source))),
        _FUNCTIONS[function.name] if function else _NONE.value,
        runtime.capability(out.device) >= 89,
        *(OUTPUTS, tokens, power_of_two(count), *main.kinds, *(gate or main).kinds),
        num_warps=8,
        num_stages=4 if runtime.capability(out.device) in (90, 100) else 2,
    )
    return out


def linear(x: Tensor, weight: DeviceWeight) -> Tensor:
    count, height, width = weight.operand.shape
    side = Side(weight, weight.prepared(x.reshape(len(x) * count, width)))
    # Not a view: layers add their bias in place, which autograd forbids on a Function's view.
    return multiply(side).resize_(len(x), count * height)
