"""The shapes of tiles."""

from typing import NamedTuple

import torch

from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import PLAIN
from lowroll.kernels.triton.operands import Operand


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    output_axis: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def tokens_for(rows: int, outputs: int) -> int:
    return runtime.power_of_two(rows, 16, 64)


def matmul_tile(weight: Operand, x: Operand, tokens: int, is_gated: bool) -> MatmulTile:
    return MatmulTile(tokens, 64, 0, 4, 3)


def tokens_for_experts(pairs: int, count: int) -> int:
    return runtime.power_of_two(pairs // count, 16, 64)


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


def attention_tile(channels: int, pages: torch.Tensor, is_decode: bool) -> AttentionTile:
    if pages.element_size() == 4:
        return AttentionTile(16, 16, 4, 1)
    if channels > 256:
        return AttentionTile(64, 32, 8, 3)
    return AttentionTile(64, 64, 4, 3) if is_decode else AttentionTile(128, 64, 8, 3)


def ways_to_split(programs: int) -> int:
    return max(8, 2048 // programs)
