"""The number types that codes and scales are stored in. Those of a byte or less are uint8."""

import math
from enum import Enum

import torch
from torch import Tensor

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Element(Enum):
    """A number type, given by its width in bits, its fraction's width and its largest value."""

    FP32 = 32, 23, torch.finfo(torch.float32).max
    E4M3 = 8, 3, 448.0
    E2M1 = 4, 1, 6.0  # two in a byte along K, the even one in the low nibble
    E8M0 = 8, 0, 2.0**127
    INT4 = 4, 0, 7.0  # packed like E2M1; a nibble holds its value plus 8
    INT8 = 8, 0, 127.0  # in two's complement
    BF16 = 16, 7, torch.finfo(torch.bfloat16).max

    def __init__(self, bits: int, fraction_bits: int, largest: float) -> None:
        self.bits = bits
        self.fraction_bits = fraction_bits
        self.largest = largest

    def __repr__(self) -> str:
        return self.name

    @property
    def dtype(self) -> torch.dtype:
        return {32: torch.float32, 16: torch.bfloat16}.get(self.bits, torch.uint8)

    @property
    def is_integer(self) -> bool:
        """Whether this is an integer. Its lowest value, -8 or -128, is read but never made."""
        return self in (INT4, INT8)

    def decode(self, stored: Tensor) -> Tensor:
        """Decode stored numbers to fp32."""
        if self.bits > 8:
            return stored.float()
        if self is INT8:
            return stored.view(torch.int8).float()
        # A table of all 256 bytes is several times faster than torch's own casts.
        table = torch.arange(256, dtype=torch.uint8, device="cpu")
        if self.bits == 4:
            values = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device="cpu")
            values = torch.cat([values, -values]) if self is E2M1 else table[:16].float() - 8
            table = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
        else:
            table = table.view(torch.float8_e4m3fn if self is E4M3 else torch.float8_e8m0fnu)
        decoded = table.float().to(stored.device).index_select(0, stored.flatten().int())
        return decoded.view(*stored.shape[:-1], stored.shape[-1] * 8 // self.bits)

    def encode(self, values: Tensor) -> Tensor:
        """Encode fp32 values as codes: clamped, and rounded to nearest even."""
        values = values.clamp(-self.largest, self.largest).contiguous()
        if self is E4M3:
            return values.to(torch.float8_e4m3fn).view(torch.uint8)
        if self is INT8:
            return values.round().to(torch.int8).view(torch.uint8)
        if self is INT4:
            return _paired((values.round() + 8).to(torch.uint8))
        assert self is E2M1
        steps = torch.tensor(_E2M1_MAGNITUDES, device=values.device, dtype=torch.float32)
        midpoints = (steps[:-1] + steps[1:]) / 2
        magnitudes = values.abs()
        down, up = (torch.bucketize(magnitudes, midpoints, right=right) for right in (False, True))
        codes = torch.where(down % 2 == 0, down, up) + 8 * values.signbit()
        return _paired(codes.to(torch.uint8))

    def holds_nan(self, stored: Tensor) -> bool:
        """Say whether anything stored is NaN or infinite."""
        if self is FP32:
            return not math.isfinite(stored.sum(dtype=torch.float64))
        if self.bits == 4 or self is INT8 or stored.numel() == 0:
            return False
        if self is BF16:
            return _largest(stored.view(torch.int16) & 0x7FFF) >= 0x7F80
        return _largest(stored) == 255 or (
            self is E4M3 and _largest(stored.view(torch.int8)) == 127
        )


def _paired(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _largest(values: Tensor) -> int:
    """Find the largest of some integers, which on a CPU NumPy does many times faster than torch."""
    return int(values.numpy().max() if values.is_cpu else values.max())


FP32, E4M3, E2M1, E8M0, INT4, INT8, BF16 = Element
