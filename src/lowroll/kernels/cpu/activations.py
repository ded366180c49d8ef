"""Quantizing activations: to the codes that a matmul takes, or to the values they stand for."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import Scheme
from lowroll.kernels.cpu import bf16_dot, encodings, integer_tile, simd
from lowroll.kernels.cpu.emit import F32, I32, LANES, Value
from lowroll.kernels.cpu.gemm import row_words
from lowroll.kernels.cpu.jit import Array, array, helper, kernel, routine
from lowroll.kernels.cpu.panels import BLOCK_K, PANEL, WeightKind
from lowroll.kernels.cpu.routines import read_arguments, run_routine
from lowroll.kernels.cpu.scales import find_scales, one_for_zero, to_divisors
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.kernels.cpu.tile import SPAN

_FLOATS = WeightKind(encodings.E4M3)


def _largest(values: Value, count: Value) -> Value:
    """Find the largest magnitude of so many values, in every lane."""
    largest = values.constant(F32, 0).variable()
    with count.ceil_div(LANES).times() as i:
        vector = simd.load(values, i * LANES, count - i * LANES)
        largest.set(simd.larger_magnitude(largest.get(), vector))
    return simd.max_magnitude(largest.get()).broadcast()


def _write_floats(out: Value, k: Value, codes: Value, scale: Value) -> None:
    """Write the codes from input k on, in the form that this CPU multiplies, and their scale."""
    block, first = out.at(k / BLOCK_K * SPAN, F32), k & (BLOCK_K - 1)
    if bf16_dot.is_fast(out):
        block.at(first / 2, F32).write(bf16_dot.input_pairs(codes))
    else:
        block.at(first, F32).write(codes)
    block.at(first / LANES + BLOCK_K, F32).write(scale)


def _emit_row(scheme: Scheme, kind: WeightKind | None, arguments: Value) -> None:
    """Emit the routine that quantizes one token: for a kind of weight, or else to its values."""
    x, width, static, out = read_arguments(arguments, 4)
    x, out = x.pointer(), out.pointer()
    overall = static.convert("trunc", I32).convert("bitcast", F32).broadcast()
    if scheme.has_global_scale:
        own = _largest(x, width) / (scheme.element.largest * scheme.scale_type.largest)
        overall = overall.equals(0).select(one_for_zero(own), overall)
    run = kind.record if kind and kind.has_integer_sums else LANES

    def to_divisor(maxima: Value) -> Value:
        return to_divisors(find_scales(maxima, scheme, overall), scheme, overall)

    def write_group(first: Value, count: Value, divisor: Value) -> None:
        with count.ceil_div(run).times() as i:
            k, rest = first + i * run, count - i * run
            values = (simd.load(x, k + at, rest - at) for at in range(0, run, LANES))
            codes = [encodings.nearest(each / divisor, scheme.element) for each in values]
            if kind is None:
                simd.store(out, k, codes[0] * divisor, rest)
            elif kind.has_integer_sums:
                joined = codes[0].shuffle(list(range(run)), codes[-1])
                integer_tile.write_record(kind, out, k, joined, divisor.lane(0))
            else:
                _write_floats(out, k, codes[0], divisor.lane(0))

    done, side = width.like(0), scheme.block[1]
    if side and scheme.is_grouped:  # short groups, whose scales are found LANES at a time
        groups, divisors = width / side, x.stack(F32, LANES)
        with groups.ceil_div(LANES).times() as i:
            numbers = (simd.minimum(i * LANES + lane, groups - 1) for lane in range(LANES))
            starts = [x.at(number * side, F32) for number in numbers]
            divisors.write(to_divisor(simd.group_maxima(encodings.FP32, starts, side)))
            with simd.minimum(groups - i * LANES, i.like(LANES)).times() as g:
                write_group((i * LANES + g) * side, g.like(side), simd.splat_at(divisors, g))
        done = groups * side
    longest = width.like(side) if side else simd.maximum(width, width.like(1))
    with (width - done).ceil_div(longest).times() as g:
        first = done + g * longest
        count = simd.minimum(width - first, longest)
        write_group(first, count, to_divisor(_largest(x.at(first, F32), count)))


class InputRecipe(NamedTuple):
    """An `ActivationQuantizer` as a kernel sees it.

    Attributes:
        routine: the address of the routine for one token. With 0, nothing is quantized.
        words: how many it writes.
        static: the bits of the static scale, in fp32; 0 if there is none.
        panel_words: how many it writes for PANEL inputs, if those can be quantized by themselves.
    """

    routine: int = 0
    words: int = 0
    static: int = 0
    panel_words: int = 0


def input_recipe(
    scheme: Scheme, kind: WeightKind | None, width: int, static: float | None
) -> InputRecipe:
    """Describe the input of a kind of weight. For none, it is the values that codes stand for."""
    bits = int(np.float32(static or 0).view(np.int32))
    if kind is None or not kind.has_integer_sums:
        words = row_words(kind, width) if kind else width
        # All weights that multiply floats take their inputs alike.
        return InputRecipe(routine(_emit_row, scheme, kind and _FLOATS), words, bits)
    is_local = scheme.is_grouped and (bool(bits) or not scheme.has_global_scale)
    panel_words = row_words(kind, PANEL) if is_local else 0
    return InputRecipe(routine(_emit_row, scheme, kind), row_words(kind, width), bits, panel_words)


@helper
def _quantize_row(row: int, x: Array, inputs: InputRecipe, out: Array) -> None:
    run_routine(inputs.routine, (x[row], x.shape[1], inputs.static, out[row]))


@kernel
def quantize_input(x: Array, inputs: InputRecipe) -> Array:
    """Return a matmul's input: `x` itself, or its codes and scales."""
    if inputs.routine == 0:
        return x
    out = np.empty((len(x), inputs.words), np.float32)
    parallel_for(_quantize_row, len(x), (x, inputs, out))
    return out


def round_inputs(x: Tensor, scheme: Scheme, overall: float | None) -> Tensor:
    recipe = input_recipe(scheme, None, x.shape[1], overall)
    return torch.from_numpy(quantize_input(array(x), recipe))
