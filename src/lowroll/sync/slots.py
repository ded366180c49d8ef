"""A model as slots of bytes: one for each matrix of each expert, and one for each small tensor."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lowroll.checkpoint.decoding import scale_fault
from lowroll.errors import LowrollError
from lowroll.formats import QuantizedTensor
from lowroll.planning import Entry, Plan, Role
from lowroll.sync.frames import Array
from lowroll.weights import WeightShard


class Slot(NamedTuple):
    """An entry's name, 1 for the up projection of a fused one, and the expert."""

    name: str
    half: int
    expert: int


def slots_of(plan: Plan) -> dict[Slot, Entry]:
    return {
        Slot(entry.name, half, expert): entry
        for entry in plan.entries
        if entry.role is not Role.TOWER
        for half in range(entry.parts if entry.is_matrix else 1)
        for expert in range(entry.part_shape[0] if entry.is_matrix else 1)
    }


def describe(slot: Slot, entry: Entry) -> str:
    details = [f"expert {slot.expert}"] * (entry.role is Role.EXPERTS)
    details += [("gate", "up")[slot.half]] * (entry.parts == 2)
    return slot.name + (f" ({', '.join(details)})" if details else "")


def _fields(entry: Entry) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """What a slot holds, in order: any global scale, scales and codes; or else plain values."""
    if not entry.is_matrix:
        return [(entry.shape, torch.float32)]
    shape, scheme = (1, *entry.part_shape[1:]), entry.scheme
    if scheme is None:
        return [(shape, entry.kept_as)]
    fields = [
        (scheme.scale_shape(shape), scheme.scale_type.dtype),
        (scheme.codes_shape(shape), torch.uint8),
    ]
    return [((1, 1), torch.float32), *fields] if scheme.has_global_scale else fields


def size_of(entry: Entry) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _fields(entry))


def to_bytes(entry: Entry, values: Tensor | QuantizedTensor) -> Array:
    """A copy of one slot's values."""
    tensors = (
        [values]
        if isinstance(values, Tensor)
        else [values.global_scale, values.scale, values.codes]
    )
    pairs = zip((each for each in tensors if each is not None), _fields(entry), strict=True)
    return np.concatenate(
        [
            t.to("cpu", dtype).reshape(-1).contiguous().view(torch.uint8).numpy()
            for t, (_, dtype) in pairs
        ]
    )


def slots_in(parts: Iterable[WeightShard]) -> Iterator[tuple[Slot, Array]]:
    """For parts that are in the plan's formats."""
    for part in parts:
        entry, values = part.entry, part.values
        for index in range(values.shape[0] if entry.is_matrix else 1):
            own = values[index : index + 1] if entry.is_matrix else values
            yield Slot(entry.name, part.half, part.first + index), to_bytes(entry, own)


def to_part(slot: Slot, entry: Entry, data: Array) -> WeightShard:
    """Quantized values are checked here. Others are checked like those from any source."""
    rest, tensors, name = torch.from_numpy(data), [], describe(slot, entry)
    for shape, dtype in _fields(entry):
        size = math.prod(shape) * dtype.itemsize
        tensors.append(rest[:size].view(dtype).view(shape))
        rest = rest[size:]
    if entry.scheme is None:
        return WeightShard(entry, name, tensors[0], slot.expert, slot.half)
    *overall, scale, codes = tensors
    values = QuantizedTensor(codes, scale, entry.scheme, next(iter(overall), None))
    sound = all(0 < each.item() < math.inf for each in overall) and not scale_fault(values)
    if not sound or entry.scheme.element.holds_nan(codes):
        raise LowrollError(f"{name} holds NaN codes, or a scale that is not positive and finite.")
    return WeightShard(entry, name, values, slot.expert, slot.half)


def checksum(data: bytes | Array) -> str:
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else data.data)


def digest(checksums: Mapping[Slot, str]) -> str:
    """Names a whole set of weights, in whatever order they came."""
    return checksum("".join(checksums[slot] for slot in sorted(checksums)).encode())
