"""Operations on one token at a time: norm, rotary and routing."""

import torch
from torch import Tensor

from lowroll.routing import Routing


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).float() * weight


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    ids = logits.argsort(dim=-1, descending=True, stable=True)[:, : routing.top_k]
    weights = logits.double().softmax(-1).gather(-1, ids)
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights.float()
