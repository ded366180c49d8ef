"""The gradient of a router's logits, in float64 like its scores."""

import triton
import triton.language as tl
from torch import Tensor

from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import INFINITY, sigmoid, softplus
from lowroll.kernels.triton.routing import reach_of, sparsemixer_shares
from lowroll.kernels.triton.runtime import pid64, power_of_two
from lowroll.routing import Routing


@triton.jit
def _route_grads(
    d_logits: tl.tensor,
    dy: tl.tensor,
    all_logits: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    reach: tl.tensor,
    count: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token = pid64(0)
    experts = tl.arange(0, EXPERTS)
    exists = experts < count
    logits = tl.load(all_logits + token * count + experts, exists, 0.0).to(tl.float64)
    is_chosen = experts < 0
    grads = tl.zeros((EXPERTS,), tl.float64)
    for rank in tl.static_range(TOP_K):
        matches = experts == tl.load(ids + token * TOP_K + rank)
        is_left = exists & ~is_chosen
        is_chosen |= matches
        grad = tl.load(dy + token * TOP_K + rank).to(tl.float64) * scale
        if reach is None:
            grads = tl.where(matches, grad, grads)
        else:
            shares = sparsemixer_shares(logits.to(tl.float32), is_left, matches, reach)
            own = tl.sum(tl.where(matches, shares, 0.0))
            grads += grad * own * (matches.to(tl.float64) - shares)

    if SCORING == "softmax":
        logits = tl.where(exists, logits, -INFINITY)
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = sigmoid(logits)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(logits))
    else:
        scores = logits
    if RENORMALIZE:
        total = tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
        grads = tl.where(is_chosen, (grads - tl.sum(grads * scores) / total) / total, 0.0)
    if SCORING == "softmax":
        grads = scores * (grads - tl.sum(grads * scores))
    elif SCORING == "sigmoid":
        grads *= scores * (1.0 - scores)
    elif SCORING == "sqrtsoftplus":
        grads *= sigmoid(logits) / tl.where(scores > 0, 2.0 * scores, 1.0)
    tl.store(d_logits + token * count + experts, grads.to(tl.float32), exists)


def route(dy: Tensor, logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
    tokens, count = logits.shape
    d_logits = logits.new_empty(tokens, count)
    tensors = (each.contiguous() for each in (dy, logits, ids))
    sizes = count, power_of_two(count), routing.top_k
    scalars = float(routing.scale), reach_of(routing)
    arguments = *tensors, *scalars, *sizes, routing.scoring, bool(routing.renormalize)
    runtime.launch(
        _route_grads, (tokens,), d_logits, *arguments, num_warps=1 if count <= 128 else 4
    )
    return d_logits
