"""The shapes of tiles, as they were tuned on an H100. No choice here changes a bit of a result.

That holds as long as a matmul's tile has at least 64 weights, which keeps Hopper on one kind of
instruction, and as long as attention's tile depends only on the model.
"""

from typing import NamedTuple

import torch

from lowroll.kernels.triton import runtime
from lowroll.kernels.triton.numerics import E2M1, PLAIN
from lowroll.kernels.triton.operands import BLOCK_K, Operand, step_within


class MatmulTile(NamedTuple):
    """A matmul's tile. With `output_axis` 0, the weights are the tensor cores' left operand."""

    tokens: int
    outputs: int
    output_axis: int
    warps: int
    stages: int
    unroll: int = 1


class AttentionTile(NamedTuple):
    """Attention's tile: so many rows of queries, against so many keys at a time."""

    rows: int
    keys: int
    warps: int
    stages: int


def _is_roomy(device: torch.device) -> bool:
    """Say whether a GPU has 227 KiB of shared memory for a program. Others have as little as 99."""
    return runtime.capability(device) in (90, 100, 103)


def tokens_for(rows: int) -> int:
    """Choose the tokens in a tile of a dense matmul. Large tiles pay only if they fill the GPU."""
    return runtime.power_of_two(rows, 16, 64) if rows <= 1024 else 128


def tokens_for_experts(pairs: int, count: int) -> int:
    """Choose the tokens in a tile of experts, so that most experts need only one."""
    return runtime.power_of_two(2 * pairs // count, 16, 64) if pairs <= 128 * count else 128


def matmul_tile(weight: Operand, x: Operand, tokens: int, is_gated: bool) -> MatmulTile:
    """Choose a tile of so many tokens, or of half as many."""
    # Short steps need more loads in flight. Two steps at a turn are faster, except for FP4's.
    if step_within(weight.block_columns, x.block_columns) < BLOCK_K.value:
        stages, unroll = (8, 1) if weight.element is E2M1 else (4, 2)
        return MatmulTile(min(tokens, 64), 64, 0, 4, stages, unroll)
    if not _is_roomy(x.data.device):
        return MatmulTile(min(tokens, 64), 64, 0, 4, 2)
    # Few tokens cannot fill the left operand, and weights that are decoded have to be it.
    is_decoded = weight.element is not PLAIN and x.element is PLAIN
    if tokens < 64 or x.data.dtype is torch.float32:
        return MatmulTile(min(tokens, 64), 64, 0, 4, 4)
    if is_decoded:
        if weight.element is not E2M1 or (is_gated and tokens == 64):
            return MatmulTile(64, 64, 0, 4, 4)
        return MatmulTile(tokens if is_gated else 64, 128, 0, 8, 3)
    # With few steps along K, storing takes as long as multiplying, so programs should share an SM.
    is_shallow = weight.width.value <= 1024
    if tokens == 64:
        return MatmulTile(64, 64, 1, 4, 3 if is_shallow else 4)
    if is_shallow and not is_gated:
        is_plain = weight.element is PLAIN
        return MatmulTile(128, 128, 0, 8, 3) if is_plain else MatmulTile(64, 128, 1, 4, 3)
    return MatmulTile(128, 128, 1, 8, 4)


def shrink_stages(device: torch.device) -> int:
    """Choose the stages of an adapter's first half, each of which takes 32 KiB."""
    return 4 if _is_roomy(device) else 2


def attention_tile(channels: int, pages: torch.Tensor, is_latent: bool) -> AttentionTile:
    """Choose the tile for values of so many channels, a power of two.

    Shared memory holds the queries, and a block of keys and of values for each stage. A latent
    cache's values are its keys, and an FP8 cache's are half as large as BF16's. The tiles for
    heads of 256 in BF16, and of 512, are chosen to fit and have not been timed.
    """
    if pages.element_size() == 4:
        return AttentionTile(16, 16, 4, 1)
    if not _is_roomy(pages.device):
        return AttentionTile(64, 32, 4, 2) if channels <= 128 else AttentionTile(16, 32, 8, 2)
    if channels <= 128:
        return AttentionTile(64, 64, 4, 3)
    if channels == 256:
        return AttentionTile(64, 64, 8, 3 if is_latent or pages.element_size() == 1 else 2)
    return AttentionTile(64, 64 if is_latent else 32, 8, 2)
