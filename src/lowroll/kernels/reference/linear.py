"""Matmuls: with one matrix, or with a token's experts."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.formats import QuantizedTensor
from lowroll.kernels.inputs import ActivationQuantizer
from lowroll.kernels.interface import (
    ActivationFunction,
    ExpertWeights,
    LowRank,
    StackShape,
    Storage,
)


class PlainWeight:
    """A stack that keeps each matrix as it was written."""

    adapter: LowRank | None = None

    def __init__(
        self, shape: StackShape, storage: Storage, quantizer: ActivationQuantizer | None = None
    ) -> None:
        self.storage = storage
        self.quantizer = quantizer
        self.matrices: list[Tensor | QuantizedTensor] = [torch.empty(0)] * shape[0]

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        for index in range(source.shape[0]):
            matrix = source[index]
            if isinstance(matrix, Tensor):
                assert isinstance(self.storage, torch.dtype)
                matrix = matrix.to(self.storage, copy=True)
            self.matrices[first + index] = matrix

    def read(self, index: int) -> Tensor | QuantizedTensor:
        return self.matrices[index][None]

    def decoded(self, index: int) -> Tensor:
        matrix = self.matrices[index]
        return matrix.dequantize() if isinstance(matrix, QuantizedTensor) else matrix.float()

    def rows(self, indices: Tensor) -> Tensor:
        matrix = self.matrices[0]
        if isinstance(matrix, Tensor):
            return matrix[indices].float()
        return QuantizedTensor(
            matrix.codes[indices], matrix.scale[indices], matrix.scheme
        ).dequantize()

    def adapted(self, adapter: LowRank) -> "PlainWeight":
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def multiply(self, x: Tensor, index: int) -> Tensor:
        """Quantize the input if the weight asks for that, and multiply it by one matrix."""
        rounded = self.quantizer(x) if self.quantizer else x
        y = F.linear(rounded.double(), self.decoded(index).double())
        if adapter := self.adapter:
            inner = adapter.scale * F.linear(x.double(), adapter.a[index].double())
            y += inner @ adapter.b[index].double()
        return y.float()


allocate = PlainWeight


def linear(x: Tensor, weight: PlainWeight) -> Tensor:
    slices = x.tensor_split(len(weight.matrices), dim=1)
    return torch.cat([weight.multiply(part, index) for index, part in enumerate(slices)], dim=1)


def linears(x: Tensor, weights: Sequence[PlainWeight]) -> list[Tensor]:
    return [linear(x, weight) for weight in weights]


def activate(
    gate: Tensor, up: Tensor, function: ActivationFunction, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Apply an expert's activation function, taking its sigmoid in `dtype`."""
    if function.name == "relu2":
        return up.relu().square()
    if function.name == "gelu_tanh":
        return F.gelu(gate.to(dtype), approximate="tanh").float() * up
    limit = function.limit
    if function.name == "gpt_oss":
        gate = gate.clamp(max=limit).to(dtype)
        return (gate * F.sigmoid(function.alpha * gate)).float() * (up.clamp(-limit, limit) + 1)
    gate = F.silu(gate.to(dtype)).float()
    return gate * up if limit == torch.inf else gate.clamp(max=limit) * up.clamp(-limit, limit)


def experts(x: Tensor, ids: Tensor, weights: Tensor, block: ExpertWeights) -> Tensor:
    def project(x: Tensor, which: int, expert: int) -> Tensor:
        weight = (block.gate, block.up, block.down)[which]
        bias = block.biases[which]
        y = x if weight is None else weight.multiply(x, expert)
        return y if bias is None else y + bias.reshape(-1, y.shape[1])[expert]

    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, ranks = torch.where(ids == expert)
        gate, up = (project(x[tokens], which, expert) for which in (0, 1))
        hidden = activate(gate, up, block.function)
        out.index_add_(0, tokens, weights[tokens, ranks, None] * project(hidden, 2, expert))
    return out
