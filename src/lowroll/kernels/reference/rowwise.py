"""Operations on one token at a time: norm, rotary and pointwise functions."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": F.sigmoid,
    "silu": F.silu,
    "softplus": F.softplus,
    "exp": torch.exp,
    "tanh": torch.tanh,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).float() * weight


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    wide = x.double()
    y = rms_norm(wide - wide.mean(-1, keepdim=True), weight, epsilon)
    return y if bias is None else y + bias


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[1]
    cos, sin = cos[:, None], sin[:, None]
    first, second, rest = x.split([half, half, x.shape[2] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def pointwise(x: Tensor, function: str) -> Tensor:
    return _FUNCTIONS[function](x.double()).float()
