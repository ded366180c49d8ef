"""AdamW for parameters in BF16, which loses no update to rounding.

At a learning rate of 1e-6, a step is about a hundredth of the gap between neighbouring BF16
weights. So each weight's next 16 bits are kept beside it, and the two together are an fp32 number.
The moments are BF16 too, rounded up or down so that they are right on average. That makes 10 bytes
a parameter with its gradient, where fp32 takes 16.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.train.config import OptimizerConfig
from lowroll.train.ranks import Ranks, local

_CHUNK = 2**17  # the values worked on at a time, which then stay in a CPU's cache
_GOLDEN = 40503  # 2¹⁶ / φ: its multiples spread evenly over 16 bits


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = _CHUNK if tensors[0].is_cpu else 2**9 * _CHUNK
    return zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True)


def _squared_norm(tensor: Tensor) -> float:
    norms = [torch.linalg.vector_norm(part, dtype=torch.float32) for (part,) in _chunks(tensor)]
    return float(torch.stack(norms).double().square().sum())


def _joined(high: Tensor, low: Tensor) -> Tensor:
    return high.float().view(torch.int32).add_(low).view(torch.float32)


def _round_into(target: Tensor, values: Tensor, offsets: Tensor | int) -> None:
    """To BF16, upwards in magnitude where the lower 16 bits and the offset carry."""
    target.view(torch.int16).copy_((values.view(torch.int32) + offsets).bitwise_right_shift_(16))


class AdamW:
    """`state` holds `mean`, `square` and, for BF16, `low` of each parameter, under dotted names.

    Of a sharded parameter, it holds this rank's rows.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], config: OptimizerConfig, ranks: Ranks | None = None
    ) -> None:
        self.parameters, self._config, self.steps = parameters, config, 0
        self._ranks = ranks or Ranks()
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            kinds = {"mean": parameter.dtype, "square": parameter.dtype}
            kinds |= {"low": torch.int16} if parameter.dtype is torch.bfloat16 else {}
            for kind, dtype in kinds.items():
                self.state[f"{kind}.{name}"] = torch.zeros_like(local(parameter), dtype=dtype)

    @staticmethod
    def state_bytes(dtype: torch.dtype) -> int:
        """For one parameter."""
        return 6 if dtype is torch.bfloat16 else 8

    @torch.no_grad()
    def step(self, lr: float, divisor: float) -> float:
        """Update by the gradients over `divisor`, clipped, and drop them. Returns their norm."""
        gradients = {
            n: local(p.grad).contiguous() for n, p in self.parameters.items() if p.grad is not None
        }
        own = [(name, _squared_norm(gradient)) for name, gradient in gradients.items()]
        squares = 0.0
        for name, square in self._ranks.gather(own):
            if not math.isfinite(square):
                raise LowrollError(
                    f"The gradient of {name} is not finite, so no weight was changed. Resume from "
                    "the last checkpoint with a lower optimizer.lr, or with smaller rewards."
                )
            squares += square
        if not squares:
            self._drop_gradients()
            return 0.0
        norm = squares**0.5 / divisor
        scale = min(1.0, self._config.grad_clip / (norm + 1e-6)) / divisor
        self.steps += 1
        for name, gradient in gradients.items():
            self._update(name, gradient, scale, lr)
        self._drop_gradients()
        return norm

    def _drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _update(self, name: str, gradient: Tensor, scale: float, lr: float) -> None:
        config, (first, second) = self._config, self._config.betas
        held = [self.state.get(f"{kind}.{name}") for kind in ("mean", "square", "low")]
        tensors = local(self.parameters[name]), gradient, *(t for t in held if t is not None)
        root = (1 - second**self.steps) ** 0.5
        rate, offsets = lr * root / (1 - first**self.steps), None
        for weight, part, mean, square, *low in _chunks(*tensors):
            wide = _joined(weight, *low) if low else weight
            g, m, v = part.float().mul_(scale), mean.float(), square.float()
            m.lerp_(g, 1 - first)
            v.mul_(second).addcmul_(g, g, value=1 - second)
            if config.weight_decay:
                wide.mul_(1 - lr * config.weight_decay)
            wide.addcdiv_(m, torch.sqrt(v, out=g).add_(config.eps * root), value=-rate)
            if low:
                if offsets is None:
                    offsets = torch.arange(len(g), device=g.device) * 25717 + self.steps * _GOLDEN
                    offsets = (offsets & 0xFFFF).int()
                _round_into(mean, m, offsets[: len(g)])
                _round_into(square, v, offsets[: len(g)])
                _round_into(weight, wide, 0x8000)
                low[0].copy_(wide.view(torch.int32))
