"""A hash of tensors' contents, which sees every write, also one made through `.data`."""

from collections.abc import Sequence
from functools import cache

import torch
import xxhash
from torch import Tensor

_ROW = 2**14  # the words that a device reduces to one number
_ROWS = 2**11  # at a time, which takes 256 MiB


def digest(tensors: Sequence[Tensor]) -> bytes:
    """Hash the tensors' types, shapes and bytes, in order. A device is waited for only once."""
    hashed, sums = xxhash.xxh3_128(), []
    for tensor in tensors:
        hashed.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        data = tensor.detach().reshape(-1).view(torch.uint8)
        if data.is_cpu:
            hashed.update(data.numpy().data)
        else:
            sums += row_sums(data)
    if sums:
        hashed.update(torch.cat([each.to(sums[0].device) for each in sums]).cpu().numpy().data)
    return hashed.digest()


def row_sums(data: Tensor) -> list[Tensor]:
    """Reduce bytes where they lie, with a multilinear hash of each row of words.

    Each word of at most 32 bits is multiplied by a random 64-bit key for its place, so two rows
    that differ have the same sum with a chance of at most 2⁻³².
    """
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    keys, whole = _keys(data.device), len(words) - len(words) % _ROW
    blocks = *words[:whole].view(whole // _ROW, _ROW).split(_ROWS), words[None, whole:]
    return [(block * keys[: block.shape[1]]).sum(1) for block in blocks]


@cache
def _keys(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_ROW,), generator=generator, device="cpu").to(device)
