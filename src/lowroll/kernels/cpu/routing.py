"""Scoring, grouping, top-k and weighting in one pass over a token's logits."""

import numpy as np
import torch
from torch import Tensor

from lowroll.kernels.cpu.jit import Array, array, helper, kernel, optional, parallel
from lowroll.kernels.cpu.threads import parallel_for
from lowroll.routing import SCORINGS, Routing

_SOFTMAX, _SIGMOID, _SQRTSOFTPLUS = map(SCORINGS.index, ("softmax", "sigmoid", "sqrtsoftplus"))

RoutingArgs = tuple[int, int, bool, int, int, bool, float]
"""top_k, scoring, whether scores rank the experts, groups, groups kept, renormalize and scale."""


@helper
def softplus(x: float) -> float:
    return max(x, 0.0) + np.log1p(np.exp(-abs(x)))


@helper
def _score(logits: Array, scoring: int, scores: Array) -> None:
    largest = -np.inf
    total = 0.0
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
def _top_k(keys: Array, best: Array) -> None:
    """Fill `best` with the indices of the largest keys, by a stable insertion sort."""
    for index in range(len(keys)):
        rank = min(index, len(best))
        while rank > 0 and keys[index] > keys[best[rank - 1]]:
            if rank < len(best):
                best[rank] = best[rank - 1]
            rank -= 1
        if rank < len(best):
            best[rank] = index


@helper
def _mask_groups(keys: Array, groups: int, kept: int) -> None:
    """Set the keys outside the `kept` best groups to -inf. Each is ranked by its two best."""
    size = len(keys) // groups
    group_scores = np.empty(groups, np.float32)
    pair = np.empty(2, np.int64)
    order = np.empty(groups, np.int64)
    for group in range(groups):
        members = keys[group * size : (group + 1) * size]
        _top_k(members, pair)
        group_scores[group] = members[pair[0]] + members[pair[1]]
    _top_k(group_scores, order)
    for group in order[kept:]:
        for expert in range(group * size, (group + 1) * size):
            keys[expert] = -np.inf


@helper
def _route(
    token: int, logits: Array, bias: Array, method: RoutingArgs, ids: Array, weights: Array
) -> None:
    """Route one token."""
    _, scoring, by_score, groups, kept, renormalize, scale = method
    count = logits.shape[1]
    row = logits[token]
    best = ids[token]
    scores, keys = np.empty(count, np.float32), np.empty(count, np.float32)
    _score(row, scoring, scores)
    for expert in range(count):
        keys[expert] = scores[expert] if by_score else row[expert]
    for expert in range(len(bias)):
        keys[expert] += bias[expert]
    if kept < groups:
        _mask_groups(keys, groups, kept)
    _top_k(keys, best)
    total = 0.0
    for expert in best:
        total += scores[expert]
    for rank in range(len(best)):
        weights[token, rank] = scores[best[rank]] / (total + 1e-20 if renormalize else 1) * scale


@kernel
def select_experts(logits: Array, bias: Array, method: RoutingArgs) -> tuple[Array, Array]:
    """Choose each token's experts, and return their ids and weights."""
    shape = len(logits), method[0]
    ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
    parallel_for(_route, len(logits), (logits, bias, method, ids, weights))
    return ids, weights


def routing_args(routing: Routing, experts: int, bias: Tensor | None) -> RoutingArgs:
    """Convert a routing to the plain tuple that kernels take."""
    assert routing.top_k <= experts
    assert not routing.is_sparsemixer
    assert bias is None or bias.shape == (experts,)
    scoring = SCORINGS.index(routing.scoring)
    by_score = routing.bias_space == "score" or (bias is None and routing.is_grouped)
    groups = int(routing.num_groups), int(routing.topk_groups)
    weighting = bool(routing.renormalize), float(routing.scale)
    return int(routing.top_k), scoring, by_score, *groups, *weighting


@parallel
def _sparsemixer(
    token: int, logits: Array, ids: Array, reach: np.float32, scale: float, weights: Array
) -> None:
    """Weigh one token's experts, each by a softmax over the logits within `reach` of its own."""
    row = logits[token]
    for rank in range(ids.shape[1]):
        best = ids[token, rank]
        total = 0.0
        for expert in range(len(row)):
            is_taken = row[expert] > row[best] or (row[expert] == row[best] and expert < best)
            is_far = (row[best] - row[expert]) / max(abs(row[expert]), row[best]) > reach
            if not (is_taken or is_far):
                total += np.exp(np.float64(row[expert]) - np.float64(row[best]))
        weights[token, rank] = scale / total


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    values = array(logits)
    choice = Routing(top_k=routing.top_k, scoring="none") if routing.is_sparsemixer else routing
    args = routing_args(choice, logits.shape[1], bias)
    ids, weights = select_experts(values, optional(bias), args)
    if routing.is_sparsemixer:
        reach = np.float32(2 * routing.jitter)
        _sparsemixer(len(values), values, ids, reach, float(routing.scale), weights)
    return torch.from_numpy(ids), torch.from_numpy(weights)
