"""Operations on one token at a time: norm, rotary and routing."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu import simd
from lowroll.kernels.cpu.emit import LANES
from lowroll.kernels.cpu.jit import Array, array, kernel, threads
from lowroll.routing import Routing


@kernel(parallel=True)
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    rows, width = x.shape
    for row in prange(rows):
        origin = np.int64(row) * width
        squares = simd.splat(0.0)
        for c in range(0, width, LANES):
            values = simd.load(x, origin + c, width - c)
            squares = simd.fma(values, values, squares)
        factor = simd.splat(1 / np.sqrt(simd.sum_lanes(squares) / width + epsilon))
        for c in range(0, width, LANES):
            normalized = simd.load(x, origin + c, width - c) * factor
            simd.store(out, origin + c, normalized * simd.load(weight, c, width - c), width - c)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    threads()
    assert weight.shape == x.shape[-1:]
    rows = array(x).reshape(-1, x.shape[-1])
    out = np.empty_like(rows)
    _rms_norm(rows, array(weight), epsilon, out)
    return torch.from_numpy(out.reshape(x.shape))


@kernel(parallel=True)
def _rotary(x: Array, cos: Array, sin: Array, out: Array) -> None:
    tokens, heads, dim = x.shape
    half = dim // 2
    for row in prange(tokens * heads):
        origin, angles = np.int64(row) * dim, np.int64(row) // heads * half
        for i in range(0, half, LANES):
            count, at = half - i, origin + i
            c, s = simd.load(cos, angles + i, count), simd.load(sin, angles + i, count)
            first, second = simd.load(x, at, count), simd.load(x, at + half, count)
            simd.store(out, at, first * c - second * s, count)
            simd.store(out, at + half, second * c + first * s, count)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    threads()
    assert cos.shape == sin.shape == (x.shape[0], x.shape[2] / 2)
    out = np.empty(x.shape, np.float32)
    _rotary(array(x), array(cos), array(sin), out)
    return torch.from_numpy(out)


@kernel(parallel=True)
def _route(logits: Array, renormalize: bool, ids: Array, weights: Array) -> None:
    tokens, count = logits.shape
    top_k = ids.shape[1]
    for token in prange(tokens):
        # An insertion sort that never moves an expert past an equal one.
        row, best = logits[token], ids[token]
        for expert in range(count):
            rank = min(expert, top_k)
            while rank > 0 and row[expert] > row[best[rank - 1]]:
                if rank < top_k:
                    best[rank] = best[rank - 1]
                rank -= 1
            if rank < top_k:
                best[rank] = expert

        scores = np.empty(count, np.float32)
        for c in range(0, count, LANES):
            shifted = simd.load(row, c, count - c) - simd.splat(row[best[0]])
            simd.store(scores, c, simd.exp(shifted), count - c)
        total = 0.0
        for i in range(top_k if renormalize else count):
            total += scores[best[i] if renormalize else i]
        for rank in range(top_k):
            weights[token, rank] = scores[best[rank]] / total


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    threads()
    assert routing.top_k <= logits.shape[1]
    ids = np.empty((len(logits), routing.top_k), np.int64)
    weights = np.empty(ids.shape, np.float32)
    _route(array(logits), routing.renormalize, ids, weights)
    return torch.from_numpy(ids), torch.from_numpy(weights)
