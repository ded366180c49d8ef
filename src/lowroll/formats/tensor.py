"""The quantized tensor: codes and scales, held together."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.formats.scheme import Scheme


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A matrix, or a stack of matrices [..., N, K], in low precision.

    Attributes:
        codes: uint8 [..., N, K], unpadded; for 4-bit formats [..., N, K/2], low nibble first.
            INT8 is in two's complement, and an INT4 nibble holds its value plus 8.
        scale: one for each block: fp32, BF16, or bytes of E4M3 (NVFP4) or E8M0 (MX). It multiplies.
        scheme: the types, the block size and the scale rule.
        global_scale: NVFP4's second scale, fp32 [..., 1]. Other formats have none.
        inverted: whether the global scale divides, as in compressed-tensors, or multiplies.
    """

    codes: Tensor
    scale: Tensor
    scheme: Scheme
    global_scale: Tensor | None = None
    inverted: bool = False

    def __post_init__(self) -> None:
        scheme, shape = self.scheme, self.shape
        global_shape = (*shape[:-2], 1) if scheme.has_global_scale else None
        for what, tensor, expected, dtype in (
            ("codes", self.codes, self.codes.shape, torch.uint8),
            ("scales", self.scale, scheme.scale_shape(shape), scheme.scale_type.dtype),
            ("global scales", self.global_scale, global_shape, torch.float32),
        ):
            actual = "none" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            needed = "none" if expected is None else f"{dtype} {list(expected)}"
            if actual != needed:
                raise LowrollError(
                    f"The {what} of {list(shape)} in {scheme.name} must be {needed}, not {actual}."
                )

    @property
    def shape(self) -> torch.Size:
        """The shape of the values that the codes stand for."""
        *stack, width = self.codes.shape
        return torch.Size([*stack, width * 8 // self.scheme.bits])

    @property
    def nbytes(self) -> int:
        return self.scheme.nbytes(self.shape)

    def __getitem__(self, index: int | slice | None) -> "QuantizedTensor":
        """Select some matrices of a stack. With None, make a stack of this one matrix."""
        if index is not None and self.codes.ndim < 3:
            raise LowrollError("Only a stack of quantized matrices can be indexed.")
        return self._map(lambda tensor: tensor[index])

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        """Move the codes and scales to a device."""
        return self._map(lambda tensor: tensor.to(device))

    def _map(self, apply: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        overall = None if self.global_scale is None else apply(self.global_scale)
        return replace(self, codes=apply(self.codes), scale=apply(self.scale), global_scale=overall)

    def block_scales(self) -> Tensor:
        """Decode the scales to fp32 [..., blocks down, blocks across], times any global scale."""
        grid = self.scheme.scale_type.decode(self.scale).reshape(self.scheme.grid_shape(self.shape))
        if self.global_scale is None:
            return grid
        overall = self.global_scale[..., None]
        return grid / overall if self.inverted else grid * overall

    def dequantize(self) -> Tensor:
        """Compute the values that the codes stand for, in fp32."""
        values = self.scheme.element.decode(self.codes)
        return values.mul_(spread(self.block_scales(), self.scheme, self.shape))


def block_indices(scheme: Scheme, shape: torch.Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the block that each row lies in, and the block that each column lies in."""
    height, width = scheme.block_of(shape)
    rows, columns = (torch.arange(size, device=device) for size in shape[-2:])
    return rows // height, columns // width


def spread(grid: Tensor, scheme: Scheme, shape: torch.Size) -> Tensor:
    """Expand a grid of block scales to a scale for each element."""
    rows, columns = block_indices(scheme, shape, grid.device)
    return grid.index_select(-1, columns).index_select(-2, rows)
