"""Codes and scales, held together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats.scheme import Scheme


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A matrix, or a stack of matrices [..., N, K], in low precision.

    Attributes:
        codes: uint8 [..., N, K], the E4M3 bytes, unpadded.
        scale: fp32, one for each block. It multiplies: value = code × scale.
        scheme: the block size and the scale rule.
        global_scale: a second, tensor-wide scale. Block FP8 has none.
    """

    codes: Tensor
    scale: Tensor
    scheme: Scheme
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        expected = self.scheme.scale_shape(self.codes.shape)
        if self.scale.shape != expected:
            raise LowrollError(
                f"Codes of shape {tuple(self.codes.shape)} in blocks of {self.scheme.block} need "
                f"scales of shape {expected}, not {tuple(self.scale.shape)}."
            )

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return self.scheme.nbytes(self.shape)

    def dequantize(self) -> Tensor:
        """The values that the codes stand for, in fp32."""
        values = self.codes.view(torch.float8_e4m3fn).float()
        return values.mul_(spread(self.scale, self.scheme, self.shape))


def block_indices(scheme: Scheme, shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """The block that each row lies in, and the block that each column lies in."""
    rows = torch.arange(shape[-2], device=device) // scheme.block[0]
    columns = torch.arange(shape[-1], device=device) // scheme.block[1]
    return rows, columns


def spread(scale: Tensor, scheme: Scheme, shape: torch.Size) -> Tensor:
    """Each element's scale."""
    rows, columns = block_indices(scheme, shape, scale.device)
    return scale.index_select(-1, columns).index_select(-2, rows)
