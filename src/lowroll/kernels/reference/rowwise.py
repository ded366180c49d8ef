"""Operations on one token at a time: norm, rotary and pointwise functions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).float() * weight


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[1]
    cos, sin = cos[:, None], sin[:, None]
    first, second, rest = x.split([half, half, x.shape[2] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def pointwise(x: Tensor, function: str) -> Tensor:
    functions = {"sigmoid": F.sigmoid, "silu": F.silu, "softplus": F.softplus, "exp": torch.exp}
    return functions[function](x.double()).float()
