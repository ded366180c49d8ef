"""Matrix products: one matrix, or a token's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.formats import QuantizedTensor
from lowroll.kernels.interface import Rounding, Storage


class PlainWeight:
    """Each matrix as it was given."""

    def __init__(self, count: int, storage: Storage, rounding: Rounding | None) -> None:
        self.storage, self.rounding = storage, rounding
        self.matrices: list[Tensor | QuantizedTensor] = [torch.empty(0)] * count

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

    def rows(self, indices: Tensor) -> Tensor:
        assert isinstance(self.matrices[0], Tensor)
        return self.matrices[0][indices].float()

    def multiply(self, x: Tensor, index: int) -> Tensor:
        if self.rounding:
            x = self.rounding(x)
        matrix = self.matrices[index]
        if isinstance(matrix, QuantizedTensor):
            matrix = matrix.dequantize()
        return F.linear(x.double(), matrix.double()).float()


def allocate(
    shape: tuple[int, int, int], storage: Storage, rounding: Rounding | None = None
) -> PlainWeight:
    return PlainWeight(shape[0], storage, rounding)


def linear(x: Tensor, weight: PlainWeight) -> Tensor:
    return weight.multiply(x, 0)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate: PlainWeight, up: PlainWeight, down: PlainWeight
) -> Tensor:
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, ranks = torch.where(ids == expert)
        gated = F.silu(gate.multiply(x[tokens], expert).double()).float()
        hidden = gated * up.multiply(x[tokens], expert)
        out[tokens] += weights[tokens, ranks, None] * down.multiply(hidden, expert)
    return out
