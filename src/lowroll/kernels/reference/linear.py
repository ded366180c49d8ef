"""Matrix products: one matrix, or a token's experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels.interface import Precision
from lowroll.kernels.reference.quantize import quantize


class PlainWeight:
    """Each matrix as it was given."""

    def __init__(self, count: int, precision: Precision) -> None:
        self.precision = precision
        self.matrices: list[Tensor | QuantizedTensor] = [torch.empty(0)] * count

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        storage = self.precision.storage
        for index in range(source.shape[0]):
            matrix: Tensor | QuantizedTensor
            if isinstance(storage, Scheme):
                assert isinstance(source, QuantizedTensor)
                matrix = QuantizedTensor(source.codes[index], source.scale[index], storage)
            else:
                assert isinstance(source, Tensor)
                matrix = source[index].to(storage, copy=True)
            self.matrices[first + index] = matrix

    def rows(self, indices: Tensor) -> Tensor:
        assert isinstance(self.matrices[0], Tensor)
        return self.matrices[0][indices].float()

    def multiply(self, x: Tensor, index: int) -> Tensor:
        if self.precision.quantize_input:
            x = quantize(x, Scheme(block=(1, 128))).dequantize()
        matrix = self.matrices[index]
        if isinstance(matrix, QuantizedTensor):
            matrix = matrix.dequantize()
        return F.linear(x.double(), matrix.double()).float()


def allocate(shape: tuple[int, int, int], precision: Precision) -> PlainWeight:
    return PlainWeight(shape[0], precision)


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
