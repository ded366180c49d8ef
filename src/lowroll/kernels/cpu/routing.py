"""Scoring, grouping, top-k and weighting in one pass over a token's logits."""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional
from lowroll.kernels.cpu.threads import each
from lowroll.routing import SCORINGS, Routing

_SOFTMAX, _SIGMOID, _SQRTSOFTPLUS = map(SCORINGS.index, ("softmax", "sigmoid", "sqrtsoftplus"))

Method = tuple[int, int, bool, int, int, bool, float]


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


@helper
def _route(
    token: int,
    logits: Array,
    bias: Array,
    method: Method,
    ids: Array,
    weights: Array,
) -> None:
    _, scoring, by_score, groups, kept, renormalize, scale = method
    count = logits.shape[1]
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
        weights[token, rank] = scores[best[rank]] / (total + 1e-20 if renormalize else 1) * scale


@kernel
def choices(logits: Array, bias: Array, method: Method) -> tuple[Array, Array]:
    shape = len(logits), method[0]
    ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
    each(_route, len(logits), (logits, bias, method, ids, weights))
    return ids, weights


def method_of(routing: Routing, experts: int, bias: Tensor | None) -> Method:
    assert routing.top_k <= experts
    assert bias is None or bias.shape == (experts,)
    return (
        int(routing.top_k),
        SCORINGS.index(routing.scoring),
        routing.bias_space == "score" or (bias is None and routing.is_grouped),
        int(routing.num_groups),
        int(routing.topk_groups),
        bool(routing.renormalize),
        float(routing.scale),
    )


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    ids, weights = choices(array(logits), optional(bias), method_of(routing, logits.shape[1], bias))
    return torch.from_numpy(ids), torch.from_numpy(weights)
