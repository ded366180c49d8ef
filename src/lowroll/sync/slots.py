"""A model as slots of bytes: one for each matrix of each expert, and one for each small tensor."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import xxhash
from torch import Tensor

from lowroll.checkpoint.decoding import invalid_scale
from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan, Role
from lowroll.weights import WeightShard, quantize_on_own_device

ByteArray = npt.NDArray[np.uint8]


class Slot(NamedTuple):
    """The address of one matrix or small tensor. The order of the fields decides the digest.

    Attributes:
        name: the name of its entry in the plan.
        part: 1 for the up projection of a fused entry, else 0.
        expert: its index in a stack of experts, else 0.
    """

    name: str
    part: int
    expert: int


def slots_of(plan: Plan) -> dict[Slot, Entry]:
    """Map the slots of a whole update to their entries. A vision tower has no slots."""
    return {
        Slot(entry.name, part, expert): entry
        for entry in plan.entries
        if entry.role is not Role.TOWER
        for part in range(entry.parts if entry.is_matrix else 1)
        for expert in range(entry.part_shape[0] if entry.is_matrix else 1)
    }


def describe(slot: Slot, entry: Entry) -> str:
    """Name a slot for an error, as in `mlp.experts.gate_up_proj (expert 3, up)`."""
    details = [f"expert {slot.expert}"] if entry.role is Role.EXPERTS else []
    if entry.parts == 2:
        details.append("up" if slot.part else "gate")
    return f"{slot.name} ({', '.join(details)})" if details else slot.name


def _fields(entry: Entry) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """List the shapes and types in a slot: any global scale, scales and codes, or plain values."""
    if not entry.is_matrix:
        return [(entry.shape, torch.float32)]
    shape = (1, *entry.part_shape[1:])
    if (scheme := entry.scheme) is None:
        return [(shape, entry.kept_as)]
    scales = (scheme.scale_shape(shape), scheme.scale_type.dtype)
    codes = (scheme.codes_shape(shape), torch.uint8)
    return [((1, 1), torch.float32), scales, codes] if scheme.has_global_scale else [scales, codes]


def size_of(entry: Entry) -> int:
    """Return the number of bytes in each of an entry's slots."""
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _fields(entry))


def byte_fields(entry: Entry, values: Tensor | QuantizedTensor) -> list[Tensor]:
    """Return the bytes of each field of one slot's values, on their device and often as views."""
    if isinstance(values, Tensor):
        tensors = [values]
    else:
        tensors = [t for t in (values.global_scale, values.scale, values.codes) if t is not None]
    fields = zip(tensors, _fields(entry), strict=True)
    return [x.to(dtype).reshape(-1).contiguous().view(torch.uint8) for x, (_, dtype) in fields]


def to_bytes(entry: Entry, values: Tensor | QuantizedTensor) -> ByteArray:
    """Copy one slot's values into a flat array."""
    return np.concatenate([field.cpu().numpy() for field in byte_fields(entry, values)])


def quantize_to_slots(
    plan: Plan, shards: Iterable[WeightShard]
) -> Iterator[tuple[Slot, ByteArray]]:
    """Quantize shards by the plan, and yield the bytes of each of their slots."""
    for shard in quantize_on_own_device(plan, shards):
        entry = shard.entry
        for index in range(shard.values.shape[0] if entry.is_matrix else 1):
            values = shard.values[index : index + 1] if entry.is_matrix else shard.values
            yield Slot(entry.name, shard.part, shard.first_expert + index), to_bytes(entry, values)


def to_shard(slot: Slot, entry: Entry, data: ByteArray) -> WeightShard:
    """View a slot's bytes as a shard.

    Quantized values are checked here. Plain ones are checked later, like those from any source.
    """
    name = describe(slot, entry)
    remaining = torch.from_numpy(data)
    tensors = []
    for shape, dtype in _fields(entry):
        size = math.prod(shape) * dtype.itemsize
        tensors.append(remaining[:size].view(dtype).view(shape))
        remaining = remaining[size:]
    if entry.scheme is None:
        return WeightShard(entry, name, tensors[0], slot.expert, slot.part)
    global_scale = tensors[0] if entry.scheme.has_global_scale else None
    scale, codes = tensors[-2:]
    values = QuantizedTensor(codes, scale, entry.scheme, global_scale)
    bad_global_scale = global_scale is not None and not 0 < global_scale.item() < math.inf
    if bad_global_scale or invalid_scale(values) or entry.scheme.element.holds_nan(codes):
        raise LowrollError(f"{name} holds NaN codes, or a scale that is not positive and finite.")
    return WeightShard(entry, name, values, slot.expert, slot.part)


def checksum(data: bytes | bytearray | ByteArray) -> str:
    """Return the XXH3-128 of some bytes, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(data.data if isinstance(data, np.ndarray) else data)


def digest(checksums: Mapping[Slot, str]) -> str:
    """Identify a whole set of weights by its slots' checksums, in whatever order they came."""
    return checksum("".join(checksums[slot] for slot in sorted(checksums)).encode())
