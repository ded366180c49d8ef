"""Routing: from router logits to experts and their weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.routing import Routing

_SCORINGS = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x, threshold=40).sqrt(),
    "none": lambda x: x,
}


def _scores(logits: Tensor, routing: Routing) -> Tensor:
    return _SCORINGS[routing.scoring](logits.double()).float()


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    # Every scoring keeps the logits' order, and logits still differ where scores have saturated.
    by_score = routing.bias_space == "score" or (routing.is_grouped and bias is None)
    keys = _scores(logits, routing) if by_score else logits
    keys = keys if bias is None else keys + bias
    if routing.is_grouped:
        groups = keys.unflatten(-1, (routing.num_groups, -1))
        kept = _best(groups.topk(2).values.sum(-1), routing.topk_groups)
        excluded = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(-1, kept, False)
        keys = groups.masked_fill(excluded[..., None], -torch.inf).flatten(-2)
    ids = _best(keys, routing.top_k)
    return ids, weigh_experts(logits, ids, routing)


def _sparsemixer(logits: Tensor, ids: Tensor, jitter: float) -> Tensor:
    """Weigh each expert by a softmax over the logits near its own, less those ranked before it."""
    rows = logits[..., None, :]
    chosen = logits.gather(-1, ids)[..., None]
    is_far = (chosen - rows) / torch.maximum(rows.abs(), chosen) > 2 * jitter
    is_own = ids[..., None] == torch.arange(logits.shape[-1], device=ids.device)
    is_taken = is_own.cumsum(-2).bool() & ~is_own
    shares = torch.where(is_far | is_taken, -torch.inf, rows.double()).softmax(-1)
    return (shares * is_own).sum(-1)


def weigh_experts(logits: Tensor, ids: Tensor, routing: Routing) -> Tensor:
    """Compute the weights of these experts, however they were chosen."""
    if routing.is_sparsemixer:
        return (_sparsemixer(logits, ids, routing.jitter) * routing.scale).float()
    weights = _scores(logits, routing).gather(-1, ids).double()
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return (weights * routing.scale).float()
