"""AdamW for BF16 parameters, which loses no update to rounding.

At a learning rate of 1e-6, a step is about a hundredth of the gap between neighbouring BF16
weights. So each weight's next 16 bits are kept beside it, and the two together are its fp32 master
weight. The moments are BF16 too, rounded up or down so that they are right on average. That makes
10 bytes a parameter with its gradient, where fp32 takes 16.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.train.config import OptimizerConfig
from lowroll.train.ranks import Ranks
from lowroll.weights.merging import local_tensor

_CHUNK = 2**17  # the values worked on at a time, which then stay in a CPU's cache
_GOLDEN = 40503  # 2¹⁶ / φ: its multiples spread evenly over 16 bits
_STRIDE = 25717  # odd, so that 2¹⁶ neighbouring values all get different dithers
_TO_NEAREST = 0x8000


class AdamW:
    """AdamW with gradient clipping, over plain or FSDP-sharded parameters.

    Attributes:
        parameters: the trained parameters, by name.
        steps: how many updates have been made.
        state: for a parameter NAME, Adam's moments as `mean.NAME` and `square.NAME` and, if it is
            BF16, its master weight's low bits as `low.NAME`. Checkpoints store these keys. Of a
            sharded parameter, each holds this rank's rows.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], config: OptimizerConfig, ranks: Ranks | None = None
    ) -> None:
        self._config = config
        self._ranks = ranks or Ranks()
        self.parameters = parameters
        self.steps = 0
        self.state: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
            rows = local_tensor(parameter)
            self.state[f"mean.{name}"] = torch.zeros_like(rows)
            self.state[f"square.{name}"] = torch.zeros_like(rows)
            if rows.dtype is torch.bfloat16:
                self.state[f"low.{name}"] = torch.zeros_like(rows, dtype=torch.int16)

    @staticmethod
    def state_bytes(dtype: torch.dtype) -> int:
        """Count the bytes of state that one value of a parameter needs."""
        return 6 if dtype is torch.bfloat16 else 8

    @torch.no_grad()
    def step(self, lr: float, divisor: float) -> float:
        """Divide the gradients by `divisor`, clip and apply them, and free them.

        Returns their norm before clipping. If it is 0, nothing changes, and no step is counted.
        """
        with_grad = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        gradients = {name: local_tensor(grad).contiguous() for name, grad in with_grad.items()}
        norm = self._global_norm(gradients) / divisor
        if norm:
            scale = min(1.0, self._config.grad_clip / (norm + 1e-6)) / divisor
            self.steps += 1
            for name, gradient in gradients.items():
                self._update(name, gradient, scale, lr)
        for parameter in self.parameters.values():
            parameter.grad = None
        return norm

    def _global_norm(self, gradients: Mapping[str, Tensor]) -> float:
        """Compute the norm of all ranks' gradients, and refuse one that is not finite."""
        squares = [(name, _squared_norm(gradient)) for name, gradient in gradients.items()]
        total = 0.0
        for name, square in self._ranks.all_gather(squares):
            if not math.isfinite(square):
                raise LowrollError(
                    f"The gradient of {name} is not finite, so no weight was changed. Resume from "
                    "the last checkpoint with a lower optimizer.lr, or with smaller rewards."
                )
            total += square
        return total**0.5

    def _update(self, name: str, gradient: Tensor, scale: float, lr: float) -> None:
        """Apply AdamW to one parameter, a chunk at a time, with its gradient times `scale`."""
        config = self._config
        beta1, beta2 = config.betas
        bias_correction2_sqrt = (1 - beta2**self.steps) ** 0.5
        step_size = lr * bias_correction2_sqrt / (1 - beta1**self.steps)
        eps = config.eps * bias_correction2_sqrt
        keys = (f"{kind}.{name}" for kind in ("mean", "square", "low"))
        state = [self.state[key] for key in keys if key in self.state]
        chunks = _chunks(local_tensor(self.parameters[name]), gradient, *state)
        dither = None
        # In fp32 there is no `low`, and `master`, `m` and `v` are the stored tensors themselves.
        for weight, grad, mean, square, *low in chunks:
            master = _master_weight(weight, *low) if low else weight
            g = grad.float().mul_(scale)
            m = mean.float().lerp_(g, 1 - beta1)
            v = square.float().mul_(beta2).addcmul_(g, g, value=1 - beta2)
            if config.weight_decay:
                master.mul_(1 - lr * config.weight_decay)
            master.addcdiv_(m, torch.sqrt(v, out=g).add_(eps), value=-step_size)
            if low:
                if dither is None:
                    # This is stochastic rounding without an RNG, so a resumed run repeats it.
                    dither = torch.arange(len(g), device=g.device) * _STRIDE + self.steps * _GOLDEN
                    dither = (dither & 0xFFFF).int()
                _round_into(mean, m, dither[: len(g)])
                _round_into(square, v, dither[: len(g)])
                _round_into(weight, master, _TO_NEAREST)
                low[0].copy_(master.view(torch.int32))


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Walk tensors of the same size together, in flat views."""
    size = _CHUNK if tensors[0].is_cpu else 2**9 * _CHUNK
    return zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True)


def _squared_norm(tensor: Tensor) -> float:
    norms = [torch.linalg.vector_norm(chunk, dtype=torch.float32) for (chunk,) in _chunks(tensor)]
    return float(torch.stack(norms).double().square().sum())


def _master_weight(weight: Tensor, low: Tensor) -> Tensor:
    """Join a BF16 weight and its low 16 bits, which are signed, into fp32."""
    return weight.float().view(torch.int32).add_(low).view(torch.float32)


def _round_into(out: Tensor, values: Tensor, offsets: Tensor | int) -> None:
    """Round fp32 values to BF16: away from zero where their low 16 bits plus the offset carry."""
    out.view(torch.int16).copy_((values.view(torch.int32) + offsets).bitwise_right_shift_(16))
