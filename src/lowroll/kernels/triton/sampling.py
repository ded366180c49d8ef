"""Sampling: from logits to the sampled distribution, and to a token. A program takes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import INFINITY, magnitude_bits
from lowroll.kernels.triton.rowwise import aligned
from lowroll.kernels.triton.runtime import pid64, power_of_two
from lowroll.kernels.triton.selftest import checked

_RUN = 2**14


def _warps(run: int) -> int:
    return max(1, run // 512)


@triton.jit
def _masses(keys: tl.tensor, COUNTED: tl.constexpr) -> tl.tensor:
    """Return each token's unnormalized probability, or with COUNTED 1 for each, for top-k."""
    if COUNTED:
        return (keys > -INFINITY).to(tl.float64)
    else:
        return tl.exp(keys).to(tl.float64)


@triton.jit
def _mass_within(
    row: tl.tensor, depth: tl.tensor, size: tl.constexpr, RUN: tl.constexpr, COUNTED: tl.constexpr
) -> tl.tensor:
    """Sum the mass of the tokens whose distance below the best, as bits, is at most `depth`."""
    total = tl.zeros((RUN,), tl.float64)
    for start in range(0, size, RUN):
        offsets = start + tl.arange(0, RUN)
        keys = tl.load(row + offsets, offsets < size, -INFINITY)
        total += tl.where(magnitude_bits(keys) <= depth, _masses(keys, COUNTED), 0.0)
    return tl.sum(total, 0)


@triton.jit
def _truncate(
    row: tl.tensor, target: tl.tensor, size: tl.constexpr, RUN: tl.constexpr, COUNTED: tl.constexpr
) -> None:
    """Keep the fewest of the best tokens whose mass reaches the target, without sorting.

    Floats of one sign are ordered as their bits are, so bisection finds the exact last key.
    """
    low, high = tl.zeros((), tl.int32), tl.full((), 0x7F800000, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        reaches = _mass_within(row, middle, size, RUN, COUNTED) >= target
        low, high = tl.where(reaches, low, middle + 1), tl.where(reaches, middle, high)
    held = _mass_within(row, low - 1, size, RUN, COUNTED)
    tl.debug_barrier()
    for start in range(0, size, RUN):
        offsets = start + tl.arange(0, RUN)
        keys = tl.load(row + offsets, offsets < size, -INFINITY)
        depths = magnitude_bits(keys)
        tied = tl.where(depths == low, _masses(keys, COUNTED), 0.0)
        kept = (depths < low) | ((depths == low) & (held + tl.cumsum(tied, 0) - tied < target))
        tl.store(row + offsets, tl.where(kept, keys, -INFINITY), offsets < size)
        held += tl.sum(tied, 0)
    tl.debug_barrier()


@triton.jit
def _log_softmax(
    out: tl.tensor,
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    size: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    index = pid64(0)
    source, row = logits + index * size, out + index * size
    maxima = tl.full((RUN,), -INFINITY, tl.float32)
    for start in range(0, size, RUN):
        offsets = start + tl.arange(0, RUN)
        maxima = tl.maximum(maxima, tl.load(source + offsets, offsets < size, -INFINITY))
    largest = tl.max(maxima, 0)
    divisors = tl.zeros_like(maxima) + tl.load(temperatures + index)
    for start in range(0, size, RUN):
        offsets = start + tl.arange(0, RUN)
        keys = tl.div_rn(tl.load(source + offsets, offsets < size, 0.0) - largest, divisors)
        tl.store(row + offsets, keys, offsets < size)
    tl.debug_barrier()

    top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
    if (top_k > 0) & (top_k < size):
        _truncate(row, top_k.to(tl.float64), size, RUN, True)
    if top_p < 1:
        _truncate(row, top_p * _mass_within(row, 0x7F800000, size, RUN, False), size, RUN, False)

    log_total = tl.log(_mass_within(row, 0x7F800000, size, RUN, False)).to(tl.float32)
    tl.debug_barrier()
    for start in range(0, size, RUN):
        offsets = start + tl.arange(0, RUN)
        tl.store(row + offsets, tl.load(row + offsets, offsets < size) - log_total, offsets < size)


@checked(cases.sampling_case, lambda logits, *_: (logits.shape[1],))
def log_softmax(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape)
    size = logits.shape[1]
    inputs = map(aligned, (logits, temperature, top_k, top_p))
    run = power_of_two(size, 16, _RUN)
    runtime.launch(_log_softmax, (len(out),), out, *inputs, size, run, num_warps=_warps(run))
    return out


@triton.jit
def _sample(
    tokens: tl.tensor,
    logprobs: tl.tensor,
    uniforms: tl.tensor,
    size: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row = logprobs + pid64(0) * size
    remaining = tl.load(uniforms + pid64(0)) * _mass_within(row, 0x7F800000, size, RUN, False)
    token, lasts = tl.full((), size, tl.int32), tl.zeros((RUN,), tl.int32)
    for start in range(0, size, RUN):
        offsets = start + tl.arange(0, RUN)
        masses = _masses(tl.load(row + offsets, offsets < size, -INFINITY), False)
        mass = tl.sum(masses, 0)
        if (token == size) & (mass > remaining):
            passed = (masses > 0) & (tl.cumsum(masses, 0) > remaining)
            token = tl.min(tl.where(passed, offsets, size), 0)
        lasts = tl.where(masses > 0, offsets, lasts)
        remaining -= mass
    # If rounding leaves something remaining, the last token that can be drawn takes it.
    tl.store(tokens + pid64(0), tl.minimum(token, tl.max(lasts, 0)))


def sample(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    tokens = logprobs.new_empty(len(logprobs), dtype=torch.int64)
    size = logprobs.shape[1]
    run = power_of_two(size, 16, _RUN)
    arguments = aligned(logprobs), aligned(uniforms), size, run
    runtime.launch(_sample, (len(tokens),), tokens, *arguments, num_warps=_warps(run))
    return tokens
