"""Sampling without a sort: from logits to the distribution that is sampled, and to a token."""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, helper, parallel

# Sums run in fp32 over this many tokens and in float64 across runs, or a large vocabulary's many
# tiny probabilities would be rounded away beside a large one.
_RUN = 16 * LANES
_INFINITY_BITS = 0x7F800000


@helper
def _mass_from(keys: Array, mass: Array, threshold: float) -> float:
    """Sum `mass` over the tokens whose key reaches the threshold."""
    count = len(keys)
    total = 0.0
    for start in range(0, count, _RUN):
        run = simd.splat(0.0)
        for i in range(start, min(count, start + _RUN), LANES):
            values, against = simd.load(mass, i, count - i), simd.load(keys, i, count - i)
            run = run + simd.keep_at_least(values, against, simd.splat(threshold))
        total += simd.sum_lanes(run)
    return total


@helper
def _negative(bits: int) -> float:
    """Return minus the fp32 that has these bits."""
    return -np.float64(np.int32(bits).view(np.float32))


@helper
def _truncate(keys: Array, mass: Array, target: float) -> None:
    """Keep the fewest of the best tokens whose mass reaches the target. Keys are at most 0.

    Floats of one sign are ordered as their bits are, so bisection finds the exact last key.
    """
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        if _mass_from(keys, mass, _negative(middle)) >= target:
            high = middle
        else:
            low = middle + 1
    threshold = _negative(low)
    held = _mass_from(keys, mass, _negative(low - 1)) if low else 0.0
    for i in range(len(keys)):
        if keys[i] == threshold and held < target:
            held += mass[i]
        elif keys[i] <= threshold:
            keys[i] = -np.inf


@helper
def _exponentiate(row: Array, mass: Array) -> float:
    """Set mass = exp(row), and return its sum."""
    count = len(row)
    for i in range(0, count, LANES):
        simd.store(mass, i, simd.exp(simd.load(row, i, count - i)), count - i)
    return _mass_from(mass, mass, 0.0)


@parallel
def _log_softmax(
    r: int, logits: Array, temperature: Array, top_k: Array, top_p: Array, out: Array
) -> None:
    count = logits.shape[1]
    source, row = logits[r], out[r]
    mass = np.empty(count, np.float32)
    largest = simd.splat(-np.inf)
    for i in range(0, count, LANES):
        values = simd.keep_lanes(simd.load(source, i, count - i), 0, count - i, -np.inf)
        largest = simd.maximum(largest, values)
    largest = simd.splat(simd.max_lane(largest))
    divisor = simd.splat(temperature[r])
    for i in range(0, count, LANES):
        simd.store(row, i, (simd.load(source, i, count - i) - largest) / divisor, count - i)

    if 0 < top_k[r] < count:
        mass.fill(1)
        _truncate(row, mass, float(top_k[r]))
    if top_p[r] < 1:
        _truncate(row, mass, top_p[r] * _exponentiate(row, mass))

    log_total = simd.splat(np.log(_exponentiate(row, mass)))
    for i in range(0, count, LANES):
        simd.store(row, i, simd.load(row, i, count - i) - log_total, count - i)


def log_softmax(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    out = np.empty(logits.shape, np.float32)
    _log_softmax(len(out), array(logits), array(temperature), array(top_k), array(top_p), out)
    return torch.from_numpy(out)


@parallel
def _sample(r: int, logprobs: Array, uniforms: Array, tokens: Array) -> None:
    count = logprobs.shape[1]
    mass = np.empty(count, np.float32)
    remaining = uniforms[r] * _exponentiate(logprobs[r], mass)
    # If rounding leaves something remaining, the last token that can be drawn takes it.
    token = 0
    for i in range(count):
        if mass[i] > 0:
            token = i
            remaining = remaining - mass[i]
            if remaining < 0:
                break
    tokens[r] = token


def sample(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    tokens = np.empty(len(logprobs), np.int64)
    _sample(len(tokens), array(logprobs), array(uniforms), tokens)
    return torch.from_numpy(tokens)
