"""The layout that the CPU kernels read weights in."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowroll.formats import QuantizedTensor, Scheme
from lowroll.kernels.cpu.encodings import E4M3, E4M3_DECODED, ENCODING_OF
from lowroll.kernels.cpu.jit import Array, array
from lowroll.kernels.cpu.quantize import round_activations
from lowroll.kernels.cpu.tile import CACHE_LINE, DEPTH, STRIP
from lowroll.kernels.interface import Precision


class Strips(NamedTuple):
    """A packed weight as a kernel sees it.

    Attributes:
        data: the bytes of [E, strips, K, STRIP]. Outputs past N are zero.
        scales: fp32 [E, strips, blocks of DEPTH inputs]; all ones for unquantized weights.
        encoding: how an element of `data` is stored.
        inputs: K.
    """

    data: Array
    scales: Array
    encoding: int
    inputs: int


class PackedWeight:
    """[E, N, K] with STRIP outputs side by side, so that a product streams through memory."""

    def __init__(self, shape: tuple[int, int, int], precision: Precision) -> None:
        count, self.outputs, inputs = shape
        self.precision = precision
        storage = precision.storage
        if isinstance(storage, Scheme):
            assert storage.block[0] % STRIP == 0
            assert storage.block[1] == DEPTH
            dtype, encoding = torch.uint8, E4M3
        else:
            dtype, encoding = storage, ENCODING_OF[storage]
        layout = (count, -(-self.outputs // STRIP), inputs, STRIP)
        size = math.prod(layout) * dtype.itemsize
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        data = memory[-memory.ctypes.data % CACHE_LINE :][:size]
        scales = np.ones((*layout[:2], -(-inputs // DEPTH)), np.float32)
        self.strips = Strips(data, scales, encoding, inputs)
        self._elements = torch.from_numpy(data).view(dtype).view(layout)

    @property
    def nbytes(self) -> int:
        return self.strips.data.nbytes + self.strips.scales.nbytes

    def write(self, first: int, source: Tensor | QuantizedTensor) -> None:
        matrices = slice(first, first + source.shape[0])
        if isinstance(source, QuantizedTensor):
            bands = torch.arange(0, self.outputs, STRIP) // source.scheme.block[0]
            self.strips.scales[matrices] = (source.scale[:, bands] * E4M3_DECODED).numpy()
            source = source.codes
        target = self._elements[matrices].transpose(2, 3)
        whole, rest = divmod(self.outputs, STRIP)
        target[:, :whole] = source[:, : whole * STRIP].unflatten(1, (whole, STRIP))
        if rest:
            target[:, whole, :rest] = source[:, whole * STRIP :]

    def rows(self, indices: Tensor) -> Tensor:
        return self._elements[0, indices // STRIP, :, indices % STRIP].float()

    def input(self, x: Tensor) -> Array:
        """[T, K] as this weight takes it."""
        assert x.dtype == torch.float32
        assert x.shape[1] == self.strips.inputs
        return round_activations(array(x)) if self.precision.quantize_input else array(x)


def allocate(shape: tuple[int, int, int], precision: Precision) -> PackedWeight:
    return PackedWeight(shape, precision)
