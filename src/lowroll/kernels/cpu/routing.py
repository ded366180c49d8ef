"""Scoring, grouping, top-k and weighting in one pass over a token's logits."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional, threads
from lowroll.routing import SCORINGS, Routing

_SOFTMAX, _SIGMOID, _SQRTSOFTPLUS = map(SCORINGS.index, ("softmax", "sigmoid", "sqrtsoftplus"))


@helper
def softplus(x: float) -> float:
    return max(x, 0.0) + np.log1p(np.exp(-abs(x)))


@helper
def _score(logits: Array, scoring: int, scores: Array) -> None:
    largest, total = -np.inf, 0.0
    if scoring == _SOFTMAX:
        for logit in logits:
            largest = max(largest, logit)
        for logit in logits:
            total += np.exp(logit - largest)
    for expert in range(len(logits)):
        x = float(np.float64(logits[expert]))
        if scoring == _SOFTMAX:
            x = np.exp(x - largest) / total
        elif scoring == _SIGMOID:
            x = 1 / (1 + np.exp(-x))
        elif scoring == _SQRTSOFTPLUS:
            x = np.sqrt(softplus(x))
        scores[expert] = x


@helper
def _choose(keys: Array, best: Array) -> None:
    """An insertion sort that never moves an index past one with an equal key."""
    for index in range(len(keys)):
        rank = min(index, len(best))
        while rank > 0 and keys[index] > keys[best[rank - 1]]:
            if rank < len(best):
                best[rank] = best[rank - 1]
            rank -= 1
        if rank < len(best):
            best[rank] = index


@helper
def _close_groups(keys: Array, groups: int, kept: int) -> None:
    size, strengths = len(keys) // groups, np.empty(groups, np.float32)
    pair, order = np.empty(2, np.int64), np.empty(groups, np.int64)
    for group in range(groups):
        members = keys[group * size : (group + 1) * size]
        _choose(members, pair)
        strengths[group] = members[pair[0]] + members[pair[1]]
    _choose(strengths, order)
    for group in order[kept:]:
        for expert in range(group * size, (group + 1) * size):
            keys[expert] = -np.inf


@kernel(parallel=True)
def _route(
    logits: Array,
    bias: Array,
    method: tuple[int, bool, int, int, bool, float],
    ids: Array,
    weights: Array,
) -> None:
    scoring, by_score, groups, kept, renormalize, scale = method
    tokens, count = logits.shape
    for token in prange(tokens):
        row, best = logits[token], ids[token]
        scores, keys = np.empty(count, np.float32), np.empty(count, np.float32)
        _score(row, scoring, scores)
        for expert in range(count):
            keys[expert] = scores[expert] if by_score else row[expert]
        for expert in range(len(bias)):
            keys[expert] += bias[expert]
        if kept < groups:
            _close_groups(keys, groups, kept)
        _choose(keys, best)
        total = 0.0
        for expert in best:
            total += scores[expert]
        for rank in range(len(best)):
            weights[token, rank] = (
                scores[best[rank]] / (total + 1e-20 if renormalize else 1) * scale
            )


def choices(logits: Array, routing: Routing, bias: Tensor | None) -> tuple[Array, Array]:
    threads()
    assert routing.top_k <= logits.shape[1]
    assert bias is None or bias.shape == logits.shape[1:]
    method = (
        SCORINGS.index(routing.scoring),
        routing.bias_space == "score" or (bias is None and routing.is_grouped),
        int(routing.num_groups),
        int(routing.topk_groups),
        bool(routing.renormalize),
        float(routing.scale),
    )
    ids = np.empty((len(logits), routing.top_k), np.int64)
    weights = np.empty(ids.shape, np.float32)
    _route(logits, optional(bias), method, ids, weights)
    return ids, weights


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    ids, weights = choices(array(logits), routing, bias)
    return torch.from_numpy(ids), torch.from_numpy(weights)
