"""The modules that take the place of a stock model's own. They hold names, not weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.kernels import Backend, LayerCache, PagedBatch
from lowroll.model.source import WeightSource


@dataclass(frozen=True)
class ForwardBatch:
    """What layers with a memory need beside their input. transformers hands it down as a keyword.

    Every operation across tokens goes through here, so that training can differentiate it.

    Attributes:
        batch: where the step's tokens stand.
        pages: each attention layer's part of the KV cache, by its name.
        states: each recurrent layer's states, a row for each sequence.
    """

    batch: PagedBatch
    pages: dict[str, Tensor]
    states: dict[str, list[Tensor]]

    def attend(
        self,
        kernels: Backend,
        cache: LayerCache,
        inputs: tuple[Tensor, Tensor, Tensor],
        scale: float,
        firsts: Tensor | None,
        sinks: Tensor | None,
    ) -> Tensor:
        queries, keys, values = inputs
        kernels.write_kv(cache, keys, values, self.batch.slots)
        return kernels.attention(queries, cache, self.batch, scale, firsts, sinks)

    def convolve(
        self, kernels: Backend, name: str, x: Tensor, taps: Tensor, bias: Tensor | None
    ) -> Tensor:
        return kernels.convolve(x, taps, bias, self.states[name][0], self.batch)

    def scan(self, kernels: Backend, name: str, delta: bool, *inputs: Tensor) -> Tensor:
        queries, keys, values, decays, rates = inputs
        states = self.states[name][1]
        return kernels.scan(queries, keys, values, (decays, rates), delta, states, self.batch)


class Layer(nn.Module):
    """Stands in for the stock module called `name`."""

    def __init__(self, weights: WeightSource, name: str) -> None:
        super().__init__()
        self.weights = weights
        self.kernels = weights.kernels.base
        self.name = name
        # Some models ask a layer's weight for the type or the device to use.
        self.weight = torch.empty(0, dtype=torch.float32, device=weights.kernels.device)

    def vector(self, name: str) -> Any:
        """The small tensor of that name within this module; None if it has none."""
        return self.weights.vectors.get(f"{self.name}.{name}")

    def project(self, x: Tensor, name: str = "") -> Tensor:
        """[T, K] through the linear layer of that name within this module, and its bias."""
        prefix = f"{name}." if name else ""
        (matrix,) = self.weights.matrices[f"{self.name}.{prefix}weight"]
        y, bias = self.kernels.linear(x, matrix), self.vector(f"{prefix}bias")
        return y if bias is None else y.add_(bias)


class Embedding(Layer):
    def forward(self, ids: Tensor) -> Tensor:
        (matrix,) = self.weights.matrices[f"{self.name}.weight"]
        return matrix.rows(ids[0])[None]


class Norm(Layer):
    """An RMS norm that multiplies by its weight, by one more than that, or by nothing."""

    def __init__(self, weights: WeightSource, name: str, hf_model: Any) -> None:
        super().__init__(weights, name)
        self.epsilon = float(getattr(hf_model, "eps", None) or hf_model.variance_epsilon)
        self.width, self.adds_one = None, False
        if hasattr(hf_model, "weight"):
            (self.width,) = hf_model.weight.shape
            zeros = {"weight": torch.zeros(self.width, dtype=torch.float32)}
            self.adds_one = bool(
                torch.func.functional_call(
                    hf_model, zeros, torch.ones(self.width, dtype=torch.float32)
                )[0]
            )

    def forward(self, x: Tensor) -> Tensor:
        weight = self.vector("weight") if self.width else x.new_ones(x.shape[-1])
        rows = x if self.width in (None, x.shape[-1]) else x.reshape(-1, len(weight))
        normed = self.kernels.rms_norm(rows, weight + 1 if self.adds_one else weight, self.epsilon)
        return normed if rows is x else normed.view(x.shape)
