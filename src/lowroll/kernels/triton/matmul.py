"""One kernel for every matmul: dense or grouped by expert, plain or with an activation.

K is walked in an order that only the weight decides, and the tensor cores sum each output alike in
a tile of any shape. So the tile may follow the batch, and no token's sum can tell.

Integers are summed in int32 for as long as their scales hold and no sum can overflow: for a whole
row, or else for one step. The steps' sums are scaled and added in fp32.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.interface import ActivationFunction
from lowroll.kernels.triton import adapters, fp4, numerics, operands, runtime, tiles
from lowroll.kernels.triton.adapters import Expansion
from lowroll.kernels.triton.combine import combine
from lowroll.kernels.triton.numerics import E2M1, E4M3, INT8, PLAIN, dot, sigmoid
from lowroll.kernels.triton.operands import Operand, load_coarse, load_rows
from lowroll.kernels.triton.pairs import Dispatch, cut_into_tiles, locate, pairs_at
from lowroll.kernels.triton.runtime import ceil_div
from lowroll.kernels.triton.selftest import checked
from lowroll.kernels.triton.weights import DeviceWeight

_FUNCTIONS = ("none", "silu", "clamped_silu", "gpt_oss", "relu2", "gelu_tanh")
_NONE, _SILU, _CLAMPED_SILU, _GPT_OSS, _RELU2, _GELU = map(tl.constexpr, range(len(_FUNCTIONS)))
_BAND = tl.constexpr(8)  # so many tiles of tokens meet a dense weight while it is in the L2 cache
_NARROW = 1024  # the most outputs of a matrix whose K is cut into parts
_DEPTH = tl.constexpr(256)  # the inputs in such a part
_MOST_TERMS = tl.constexpr(2**17)  # so many products of -128 and -127 fit into an int32


class _Place(NamedTuple):
    """What one program computes. Its sums are [outputs, tokens], or the other way round.

    Attributes:
        matrix: its matrix within the stack.
        first_output: the first of its rows of that matrix.
        outputs: all of those.
        pairs: its rows of the result.
        tokens: its rows of the input.
        first_input: where its part of K begins.
        end_input: where that ends.
        output_axis: the axis of the sums along which the outputs lie. It is a constant.
        unroll: the steps in one turn of the loop along K, also a constant.
    """

    matrix: Any
    first_output: Any
    outputs: Any
    pairs: Any
    tokens: Any
    first_input: Any
    end_input: Any
    output_axis: Any
    unroll: Any


@triton.jit
def _by_output(values: tl.tensor, at: _Place) -> tl.tensor:
    return tl.expand_dims(values, 1 - at.output_axis)


@triton.jit
def _by_token(values: tl.tensor, at: _Place) -> tl.tensor:
    return tl.expand_dims(values, at.output_axis)


@triton.jit
def _weight_rows(weight: Operand, at: _Place) -> tl.tuple:
    """Return a program's rows of a stack, as `load_rows` takes them."""
    return at.matrix * weight.height + at.first_output, at.outputs - at.first_output


@triton.jit
def _oriented(weights: tl.tensor, inputs: tl.tensor, at: _Place) -> tuple[tl.tensor, tl.tensor]:
    """Return the left and the right operand of a step."""
    if at.output_axis == 0:
        return weights, tl.trans(inputs)
    else:
        return inputs, tl.trans(weights)


@triton.jit
def _load_weights(
    weight: Operand, at: _Place, k: tl.tensor, STEP: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Load a step [outputs, STEP] of a weight in its input's type. BF16 has any fine scales."""
    rows = _weight_rows(weight, at)
    if (
        weight.element == PLAIN
        or tl.float8e4nv == TYPE
        or (tl.int8 == TYPE and weight.element == INT8)
    ):
        return load_rows(weight.data.to(tl.pointer_type(TYPE)), rows, k, weight.width, STEP)
    elif tl.int8 == TYPE:
        return numerics.integers(operands.load_stored(weight, rows, k, STEP), weight.element)
    elif weight.element == E2M1:
        return fp4.load_step(weight, rows, k)
    else:
        values = operands.load_codes(weight, rows, k, STEP)
        if weight.scale != PLAIN:
            values *= operands.spread(operands.load_fine(weight, rows, k), STEP)
        return numerics.to_bf16(values)


@triton.jit
def _times_coarse(total: tl.tensor, weight: Operand, x: Operand, at: _Place, k: tl.tensor) -> Any:
    """Return the product of both operands' coarse scales at input k, in the shape of the sums."""
    if weight.block_rows % at.outputs.shape[0] == 0:
        scales = load_coarse(weight, at.matrix, at.first_output, k)
    else:
        scales = _by_output(load_coarse(weight, at.matrix, at.outputs, k), at)
    if x.block_rows > 0:
        scales = scales * _by_token(load_coarse(x, at.tokens, 0, k), at)
    return tl.broadcast_to(scales, total.shape)


@triton.jit
def _fp4_product(
    weight: Operand, codes: tl.tensor, inputs: tl.tensor, at: _Place, k: tl.tensor
) -> tl.tensor:
    """Multiply a step of 32 doubled FP4 codes by INT8 inputs, and apply the fine scales.

    The tensor cores sum no fewer than 32 integers. So each of NVFP4's two groups has a matmul of
    its own, in which the other's codes are zeros.
    """
    fine = operands.load_fine(weight, _weight_rows(weight, at), k, 32) * 0.5
    if weight.scale == E4M3:
        is_first = tl.arange(0, 32)[None, :] < 16
        first = numerics.product(*_oriented(tl.where(is_first, codes, 0), inputs, at))
        second = numerics.product(*_oriented(tl.where(is_first, 0, codes), inputs, at))
        first_scales, second_scales = tl.split(fine)
        second_scales = tl.broadcast_to(_by_output(second_scales, at), second.shape)
        return tl.fma(second, second_scales, first * _by_output(first_scales, at))
    else:
        scales = _by_output(tl.reshape(fine, at.outputs.shape), at)
        return numerics.product(*_oriented(codes, inputs, at)) * scales


@triton.jit
def _step(
    total: tl.tensor, weight: Operand, x: Operand, inputs: tl.tensor, at: _Place, k: tl.tensor
) -> tl.tensor:
    """Add one step's products to the sums. `inputs` are that step of `x`."""
    weights = _load_weights(weight, at, k, inputs.shape[1], inputs.dtype)
    a, b = _oriented(weights, inputs, at)
    if weight.element == PLAIN or total.dtype == tl.int32:
        return dot(a, b, total)
    elif (
        weight.scale == PLAIN
    ):  # which also takes each step out of the FP8 units' short accumulators
        scales = _times_coarse(total, weight, x, at, k)
        return tl.fma(numerics.product(a, b), scales, total)
    elif x.element == INT8:
        scales = tl.broadcast_to(_by_token(load_coarse(x, at.tokens, 0, k), at), total.shape)
        return tl.fma(_fp4_product(weight, weights, inputs, at, k), scales, total)
    else:
        return numerics.wait_for(dot(a, b, total))


@triton.jit
def _finish(total: tl.tensor, weight: Operand, x: Operand, at: _Place) -> tl.tensor:
    """Apply the coarse scales that wait for the end: those of whole rows of INT8, and NVFP4's."""
    if total.dtype == tl.int32:
        return total.to(tl.float32) * _times_coarse(total, weight, x, at, 0)
    elif weight.scale != E4M3:
        return total
    elif x.element == INT8:
        return total * load_coarse(weight, at.matrix, 0, 0)
    else:
        return total * fp4.NVFP4_FACTOR * _times_coarse(total, weight, x, at, 0)


@triton.jit
def _sums(weight: Operand, gate: Operand, x: Operand, at: _Place) -> tuple[tl.tensor, tl.tensor]:
    """Multiply a tile by a weight, and in the same pass over K by its gate, unless that is None."""
    # A step of plain floats is 128 bytes: it has to fit into shared memory several times over.
    BITS: tl.constexpr = weight.data.dtype.element_ty.primitive_bitwidth
    SCALED: tl.constexpr = operands.step_within(weight.block_columns, x.block_columns)
    STEP: tl.constexpr = 1024 // BITS if weight.element == PLAIN else SCALED
    EXACT: tl.constexpr = min(weight.block_columns, x.block_columns, _MOST_TERMS)
    IS_WHOLE: tl.constexpr = weight.element == INT8 and x.element == INT8 and weight.width <= EXACT
    TYPE: tl.constexpr = tl.int32 if IS_WHOLE else tl.float32
    total = tl.zeros((_by_output(at.outputs, at) + _by_token(at.tokens, at)).shape, TYPE)
    gates = total
    for k in tl.range(at.first_input, at.end_input, STEP, loop_unroll_factor=at.unroll):
        inputs = load_rows(x.data, (0, at.tokens), k, x.width, STEP)
        total = _step(total, weight, x, inputs, at, k)
        if gate is not None:
            gates = _step(gates, gate, x, inputs, at, k)
    if gate is not None:
        gates = _finish(gates, gate, x, at)
    return _finish(total, weight, x, at), gates


@triton.jit
def _add_rest(
    total: tl.tensor, adapter: Expansion, bias: tl.tensor, height: tl.tensor, at: _Place
) -> tl.tensor:
    """Add any adapter's share to the sums, and then any bias."""
    if adapter is not None:
        outputs = tl.multiple_of(at.first_output, 16) + tl.arange(0, at.outputs.shape[0])
        total = adapters.expand(
            total, adapter, at.matrix, at.pairs, outputs, height, at.output_axis
        )
    if bias is not None:
        total += _by_output(tl.load(bias + at.matrix * height + at.outputs), at)
    return total


@triton.jit
def _activate(
    gate: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, FUNCTION: tl.constexpr
) -> tl.tensor:
    """Apply an activation function. It clamps with `where`, which lets NaN through."""
    if FUNCTION == _RELU2:
        return tl.where(up < 0, 0.0, up * up)
    elif FUNCTION == _SILU:
        return gate * sigmoid(gate) * up
    elif FUNCTION == _GELU:
        return gate * numerics.gelu_share(gate) * up
    else:
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
        if FUNCTION == _GPT_OSS:
            gate = tl.where(gate > limit, limit, gate)
            return gate * sigmoid(alpha * gate) * (up + 1.0)
        else:
            gate = gate * sigmoid(gate)
            return tl.where(gate > limit, limit, gate) * up


@triton.jit
def _tile(
    weight: Operand,
    x: Operand,
    adapter: Expansion,
    bias: tl.tensor,
    gate: Operand,
    gate_x: Operand,
    gate_adapter: Expansion,
    gate_bias: tl.tensor,
    at: _Place,
    limit: tl.tensor,
    alpha: tl.tensor,
    FUNCTION: tl.constexpr,
) -> tl.tensor:
    """Compute a tile, with its adapters, its biases and its activation function."""
    if gate_x is None:
        result, gates = _sums(weight, gate, x, at)
    else:
        result, _ = _sums(weight, None, x, at)
        gates, _ = _sums(gate, None, gate_x, at)
    result = _add_rest(result, adapter, bias, weight.height, at)
    if FUNCTION != _NONE:
        gates = _add_rest(gates, gate_adapter, gate_bias, weight.height, at)
        result = _activate(gates, result, limit, alpha, FUNCTION)
    return result


@triton.jit(do_not_specialize=["rows", "across"])
def _matmul(
    outs: tl.tuple,
    weights: tl.tuple,
    x: Operand,
    expansions: tl.tuple,
    bias: tl.tensor,
    gate: Operand,
    gate_x: Operand,
    gate_adapter: Expansion,
    gate_bias: tl.tensor,
    across: tl.tensor,
    limit: tl.tensor,
    alpha: tl.tensor,
    FUNCTION: tl.constexpr,
    order: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUT_AXIS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Compute out[pair] = its matrix @ x[pair // TOP_K], for each of some weights and their outs.

    Their outputs together fill `across` tiles. Each has an adapter among the `expansions`, unless
    those are None. Without `gate_x`, the gate reads `x`. With PARTS, each part of K has a row of
    `out`.
    """
    if order is None:
        band = tl.program_id(0) // (_BAND * across) * _BAND
        within = tl.program_id(0) % (_BAND * across)
        size = tl.minimum(tl.num_programs(0) // across - band, _BAND)
        tile, first_output = band + within % size, within // size * OUTPUTS
    else:
        tile, first_output = tl.program_id(0) // across, tl.program_id(0) % across * OUTPUTS
    matrix, first, end = locate(tile, spans, rows, COUNT, SPAN, TOKENS)
    out, values, height = outs[0], weights[0].data, weights[0].height
    fine, coarse = weights[0].fine, weights[0].coarse
    if expansions is not None:
        inner, b = expansions[0].inner, expansions[0].b
    for index in tl.static_range(1, len(outs)):
        passed = first_output >= height
        first_output -= tl.where(passed, tl.cdiv(height, OUTPUTS) * OUTPUTS, 0)
        out = tl.where(passed, outs[index], out)
        values = tl.where(passed, weights[index].data, values)
        height = tl.where(passed, weights[index].height, height)
        fine = tl.where(passed, weights[index].fine, fine)
        coarse = tl.where(passed, weights[index].coarse, coarse)
        if expansions is not None:
            inner = tl.where(passed, expansions[index].inner, inner)
            b = adapters.either(passed, b, expansions[index].b)
    if first < end:
        # Lanes past an edge repeat the last row, so that the inner loop needs no mask for them.
        offsets = first + tl.arange(0, TOKENS)
        outputs = tl.multiple_of(first_output, OUTPUTS) + tl.arange(0, OUTPUTS)
        own = pairs_at(offsets, matrix, end, order, COUNT)
        tokens, clamped = (own // TOP_K).to(tl.int64), tl.minimum(outputs, height - 1)
        place = matrix.to(tl.int64), first_output, clamped, own.to(tl.int64), tokens
        first_input = tl.program_id(1) * _DEPTH if PARTS > 1 else 0
        end_input = first_input + _DEPTH if PARTS > 1 else weights[0].width
        depth = first_input, tl.minimum(end_input, weights[0].width)
        # An assignment would turn these tuples' constants into tensors.
        result = _tile(
            Operand(values, fine, coarse, height, *weights[0][4:]),
            x,
            None if expansions is None else Expansion(inner, b, expansions[0].rank),
            bias,
            gate,
            gate_x,
            gate_adapter,
            gate_bias,
            _Place(*place, *depth, OUTPUT_AXIS, UNROLL),
            limit,
            alpha,
            FUNCTION,
        )
        if OUTPUT_AXIS == 0:
            result = tl.trans(result)
        target = out + (own.to(tl.int64) * PARTS + tl.program_id(1))[:, None] * height + outputs
        mask = (offsets < end)[:, None] & (outputs < height)
        tl.store(target, numerics.narrow(result, out.dtype.element_ty), mask)


class Gate(NamedTuple):
    """A gate's weight with its bias [E, N], if it has one."""

    weight: DeviceWeight
    bias: Tensor | None = None


def multiply(
    x: Tensor,
    weights: Sequence[DeviceWeight],
    *,
    bias: Tensor | None = None,
    dispatch: Dispatch | None = None,
    gate: Gate | None = None,
    function: ActivationFunction | None = None,
    dtype: torch.dtype = torch.float32,
    parts: int = 1,
) -> list[Tensor]:
    """Multiply [T, K] by some weights that read alike, in one launch, to [pairs × parts, N].

    Their adapters, if they have any, are of one rank, and take one more launch.
    """
    main = weights[0]
    count = main.shape[0]
    inputs = main.prepare_input(x)
    expansions, gate_adapter = _shrink(x, weights, gate, dispatch)
    gating: tuple[Any, ...] = None, None, None, None
    if gate:
        gate_x = None if gate.weight.reads_like(main) else gate.weight.prepare_input(x)
        gating = gate.weight.operand, gate_x, gate_adapter, _contiguous(gate.bias)
    pairs = len(dispatch.order) if dispatch else len(x)
    heights = [weight.shape[1] for weight in weights]
    outs = tuple(x.new_empty(pairs * parts, height, dtype=dtype) for height in heights)
    span = dispatch.tokens if dispatch else tiles.tokens_for(pairs // count)
    tile = tiles.matmul_tile(main.operand, inputs, span, gate is not None)
    across = sum(ceil_div(height, tile.outputs) for height in heights)
    down, layout = cut_into_tiles(x, count, dispatch, tile.tokens)
    activation = 0.0, 0.0, _NONE.value
    if function:
        activation = float(function.limit), float(function.alpha), _FUNCTIONS.index(function.name)
    runtime.launch(
        _matmul,
        (down * across, parts),
        outs,
        tuple(weight.operand for weight in weights),
        inputs,
        expansions,
        _contiguous(bias),
        *gating,
        across,
        *activation,
        **layout,
        PARTS=parts,
        OUTPUTS=tile.outputs,
        OUTPUT_AXIS=tile.output_axis,
        UNROLL=tile.unroll,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return list(outs)


def _shrink(
    x: Tensor, weights: Sequence[DeviceWeight], gate: Gate | None, dispatch: Dispatch | None
) -> tuple[tuple[Expansion, ...] | None, Expansion | None]:
    """Apply the first half of the weights' adapters, and of their gate's. None stands for none."""
    own = [weight.adapter for weight in weights if weight.adapter]
    if not (gate and gate.weight.adapter):
        return adapters.shrink(x, own, dispatch) if own else None, None
    if gate.weight.rank == weights[0].rank:
        both = adapters.shrink(x, [*own, gate.weight.adapter], dispatch)
        return both[:-1], both[-1]
    return _shrink(x, weights, None, dispatch)[0], adapters.shrink(
        x, [gate.weight.adapter], dispatch
    )[0]


def _contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _sizes(x: Tensor, weights: Sequence[DeviceWeight]) -> tuple[Any, ...]:
    """Describe a matmul for its check. Of a large height, only its alignment is compiled in."""
    count, _, width = weights[0].shape
    heights = (weight.shape[1] for weight in weights)
    return weights[0].held, count, tuple(min(n, 2 * _NARROW + n % 16) for n in heights), width


@checked(cases.linear_case, _sizes)
def _linears(x: Tensor, weights: Sequence[DeviceWeight]) -> list[Tensor]:
    count, height, width = weights[0].shape
    if count > 1:
        (out,) = multiply(x.reshape(len(x) * count, width), weights)
        # Not a view: layers add their bias in place, which autograd forbids on a Function's view.
        return [out.resize_(len(x), count * height)]
    if len(weights) == 1 and weights[0].held == cases.Held(torch.float32) and height <= _NARROW:
        # A router is too few tiles to fill the GPU, so in every batch its K is cut alike.
        parts = ceil_div(width, _DEPTH.value)
        return [combine(multiply(x, weights, parts=parts)[0].view(len(x), parts, height))]
    return multiply(x, weights)


def linear(x: Tensor, weight: DeviceWeight) -> Tensor:
    return _linears(x, [weight])[0]


def share_a_launch(weights: Sequence[DeviceWeight]) -> bool:
    """Say whether `multiply` takes these weights together."""
    first = weights[0]
    return all(weight.reads_like(first) and weight.rank == first.rank for weight in weights)


def linears(x: Tensor, weights: Sequence[DeviceWeight]) -> list[Tensor]:
    if share_a_launch(weights) and weights[0].storage != torch.float32:
        return _linears(x, weights)
    return [linear(x, weight) for weight in weights]
