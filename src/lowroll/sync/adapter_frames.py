"""An update of the adapters alone, which is version 2 of the stream. docs/sync.md gives it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.kernels import check_tensor
from lowroll.planning import Plan
from lowroll.sync import slots
from lowroll.sync.frames import ADAPTERS_VERSION, MAGIC, OutgoingUpdate, StreamReader, encode_header
from lowroll.utils import memory
from lowroll.weights.lora import MAX_RANK, Lora, LoraFactors, adaptable, factor_shapes

_ITEM_BYTES = torch.float32.itemsize


@dataclass
class OutgoingAdapters(OutgoingUpdate):
    """An update that replaces a receiver's adapters. They travel in fp32, whatever its plan."""

    lora: Lora

    def __post_init__(self) -> None:
        for name, each in self.lora.factors.items():
            for tensor in (each.a, each.b):
                check_tensor(tensor, f"the adapter of {name}")

    def _frames(self) -> Iterator[bytes | memoryview]:
        fields = self.manifest | {"fingerprints": dict(self.lora.base), "size": self.lora.nbytes}
        yield MAGIC
        yield encode_header(format_version=ADAPTERS_VERSION, **fields)
        headers = []
        for name, each in self.lora.factors.items():
            payloads = [_to_bytes(each.a), _to_bytes(each.b)]
            header = {"name": name, "scale": float(each.scale)}
            header |= {"shapes": [each.a.shape, each.b.shape]}
            headers.append(encode_header(**header, checksums=list(map(slots.checksum, payloads))))
            yield headers[-1]
            yield from (payload.data for payload in payloads)
        self.digest = slots.checksum(b"".join(headers))
        yield encode_header(digest=self.digest)


def _to_bytes(tensor: Tensor) -> slots.ByteArray:
    values = tensor.detach().to("cpu", torch.float32).contiguous()
    return values.view(-1).numpy().view(np.uint8)


def read_adapters(stream: StreamReader, plan: Plan) -> tuple[Lora, str]:
    """Read the rest of an update of adapters, and return them with their digest.

    The sender is not trusted, so no more is read than it declared, nor than the model could take.
    Shapes and values are checked when the adapters are staged.
    """
    base, unread = stream.manifest.get("fingerprints"), stream.manifest.get("size")
    if not isinstance(base, dict) or type(unread) is not int:
        raise stream.corrupt("its manifest has no valid fingerprints and size")
    entries = {entry.name: entry for entry in adaptable(plan)}
    largest = (shape for entry in entries.values() for shape in factor_shapes(entry, MAX_RANK))
    if unread > (limit := sum(map(math.prod, largest)) * _ITEM_BYTES):
        raise LowrollError(
            f"The adapters take {unread:,} bytes, and this model's take at most {limit:,}."
        )
    memory.require(unread, "receiving the adapters", "Lower their rank.")
    factors: dict[str, LoraFactors] = {}
    headers = []
    while "digest" not in (header := stream.read_header()):
        if not _is_valid(header):
            raise stream.corrupt("a header has no valid name, scale, shapes and checksums")
        if (name := header["name"]) in factors:
            raise LowrollError(f"The adapter of {name} was given twice.")
        stream.position = f"in the adapter of {name:.200}"
        if (unread := unread - sum(map(math.prod, header["shapes"])) * _ITEM_BYTES) < 0:
            raise stream.corrupt("it is larger than its manifest says")
        a, b = map(_read_tensor, [stream] * 2, header["shapes"], header["checksums"])
        factors[name] = LoraFactors(a, b, header["scale"])
        if name not in entries:  # This refuses it now, or such names could come without end.
            Lora(factors).check_shapes(plan)
        headers.append(encode_header(**header))
        stream.position = f"after the adapter of {name}"
    if header["digest"] != (digest := slots.checksum(b"".join(headers))):
        raise stream.corrupt("the adapters are not those that the sender sealed")
    return Lora(factors, base), digest


def _is_valid(header: dict[str, Any]) -> bool:
    match header:
        case {"name": str(), "scale": float(), "shapes": [[*a], [*b]], "checksums": [_, _]}:
            return all(type(size) is int and size > 0 for size in a + b)
    return False


def _read_tensor(stream: StreamReader, shape: list[int], checksum: object) -> Tensor:
    data = stream.read_exactly(math.prod(shape) * _ITEM_BYTES)
    if slots.checksum(data) != checksum:
        raise stream.corrupt("its bytes fail their checksum")
    values = np.require(np.frombuffer(data, np.float32), requirements="W")
    return torch.from_numpy(values).view(shape)
