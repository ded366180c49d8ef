"""Routing in one kernel: from a token's logits to its experts and their weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels import cases
from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import INFINITY, sigmoid, softplus
from lowroll.kernels.triton.runtime import pid64, power_of_two
from lowroll.kernels.triton.selftest import checked
from lowroll.routing import SCORINGS, Routing

_SOFTMAX = tl.constexpr(SCORINGS.index("softmax"))
_SIGMOID = tl.constexpr(SCORINGS.index("sigmoid"))
_SQRT_SOFTPLUS = tl.constexpr(SCORINGS.index("sqrtsoftplus"))


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Score in float64 and round once, as the reference does, so that near ties fall alike."""
    wide = logits.to(tl.float64)
    if SCORING == _SOFTMAX:
        wide = tl.exp(wide - tl.max(wide))
        wide = wide / tl.sum(wide)
    elif SCORING == _SIGMOID:
        wide = sigmoid(wide)
    elif SCORING == _SQRT_SOFTPLUS:
        wide = tl.sqrt(softplus(wide))
    return wide.to(tl.float32)


@triton.jit
def _best_groups(keys: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """Mark the KEPT best of [groups, members], ranking each by the sum of its two best."""
    members, groups = tl.arange(0, keys.shape[1])[None, :], tl.arange(0, keys.shape[0])
    best = tl.max(keys, 1)
    first = tl.min(tl.where(keys == best[:, None], members, keys.shape[1]), 1)
    sums = best + tl.max(tl.where(members == first[:, None], -INFINITY, keys), 1)
    tied = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum(((sums[None, :] > sums[:, None]) | tied).to(tl.int32), 1) < KEPT


@triton.jit
def sparsemixer_shares(
    logits: tl.tensor, is_left: tl.tensor, is_chosen: tl.tensor, reach: tl.tensor
) -> tl.tensor:
    """Take a softmax, in float64, over the logits that are left and near the chosen one."""
    chosen = tl.max(tl.where(is_chosen, logits, -INFINITY))
    others = tl.where(is_left, logits, chosen)
    size = tl.maximum(tl.abs(others), chosen)
    is_far = tl.div_rn(chosen - others, tl.where(size > 0, size, 1.0)) > reach
    wide = tl.where(is_left & ~is_far, logits, -INFINITY).to(tl.float64)
    shares = tl.exp(wide - tl.max(wide))
    return shares / tl.sum(shares)


def reach_of(routing: Routing) -> float | None:
    """Return how far a logit may be from the chosen one in sparsemixer; None for other scorings."""
    return 2.0 * routing.jitter if routing.is_sparsemixer else None


@triton.jit
def _route(
    ids: tl.tensor,
    weights: tl.tensor,
    all_logits: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    reach: tl.tensor,
    groups: tl.constexpr,
    members: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    KEPT: tl.constexpr,
    TOP_K: tl.constexpr,
    RANKS: tl.constexpr,
    SCORING: tl.constexpr,
    BY_SCORE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token = pid64(0)
    group, member = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    experts = group * members + member
    exists = (group < groups) & (member < members)
    logits = tl.load(all_logits + token * (groups * members) + experts, exists, -INFINITY)
    scores = _scores(logits, SCORING)
    keys = scores if BY_SCORE else logits
    if bias is not None:
        keys += tl.load(bias + experts, exists, 0.0)
    keys = tl.where(exists, keys, -INFINITY)
    if groups > KEPT:
        keys = tl.where(_best_groups(keys, KEPT)[:, None], keys, -INFINITY)

    ranks = tl.arange(0, RANKS)
    chosen = tl.zeros((RANKS,), tl.int32)
    topk_weights = tl.zeros((RANKS,), tl.float64)
    for rank in range(TOP_K):
        # If the logits are NaN nothing equals their maximum, and the last expert is taken.
        best = tl.min(tl.where(exists & (keys == tl.max(keys)), experts, groups * members - 1))
        is_best = exists & (experts == best)
        chosen = tl.where(ranks == rank, best, chosen)
        if reach is not None:
            scores = sparsemixer_shares(logits, keys != -INFINITY, is_best, reach).to(tl.float32)
        topk_weights = tl.where(ranks == rank, tl.sum(tl.where(is_best, scores, 0.0)), topk_weights)
        keys = tl.where(is_best, -INFINITY, keys)
    if RENORMALIZE:
        topk_weights = topk_weights / (tl.sum(topk_weights, 0) + 1e-20)
    tl.store(ids + token * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, topk_weights * scale, ranks < TOP_K)


@checked(cases.route_case, lambda logits, routing, bias: (routing, logits.shape[1]))
def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    ids = logits.new_empty(len(logits), routing.top_k, dtype=torch.int64)
    weights = logits.new_empty(ids.shape)
    groups, kept = (routing.num_groups, routing.topk_groups) if routing.is_grouped else (1, 1)
    members = logits.shape[1] // groups
    inputs = logits.contiguous(), None if bias is None else bias.contiguous(), float(routing.scale)
    grouping = groups, members, power_of_two(groups), power_of_two(members), kept
    top_k = routing.top_k, power_of_two(routing.top_k)
    by_score = routing.bias_space == "score" or (routing.is_grouped and bias is None)
    rule = SCORINGS.index(routing.scoring), by_score, bool(routing.renormalize)
    arguments = ids, weights, *inputs, reach_of(routing), *grouping, *top_k, *rule
    runtime.launch(_route, (len(logits),), *arguments, num_warps=1 if logits.shape[1] <= 512 else 8)
    return ids, weights
