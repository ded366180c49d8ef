"""A hash of tensors' contents, which sees every write, also one made through `.data`."""

from collections.abc import Sequence
from functools import cache

import torch
import xxhash
from torch import Tensor

_ROW_WORDS = 2**14  # a device reduces this many words to one number
_BATCH_ROWS = 2**11  # this many rows are reduced at a time, which takes 256 MiB


def digest(tensors: Sequence[Tensor]) -> bytes:
    """Hash the tensors' types, shapes and bytes, in order. A device is waited for only once."""
    hasher = xxhash.xxh3_128()
    sums = []
    for tensor in tensors:
        hasher.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        data = tensor.detach().reshape(-1).view(torch.uint8)
        if data.is_cpu:
            hasher.update(data.numpy().data)
        else:
            sums += row_sums(data)
    if sums:
        hasher.update(torch.cat([each.to(sums[0].device) for each in sums]).cpu().numpy().data)
    return hasher.digest()


def row_sums(data: Tensor) -> list[Tensor]:
    """Reduce bytes on their device, with a multilinear hash of each row of words.

    Each word of at most 32 bits is multiplied by a random 64-bit key for its index, so two rows
    that differ have the same sum with a chance of at most 2⁻³².
    """
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    num_rows = len(words) // _ROW_WORDS
    rows = words[: num_rows * _ROW_WORDS].view(num_rows, _ROW_WORDS)
    batches = *rows.split(_BATCH_ROWS), words[None, rows.numel() :]
    return [(batch * _keys(data.device)[: batch.shape[1]]).sum(1) for batch in batches]


@cache
def _keys(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**63), 2**63 - 1, (_ROW_WORDS,), generator=generator, device="cpu")
    return keys.to(device)
