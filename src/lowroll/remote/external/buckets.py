"""Buckets: consecutive tensors of an update in one flat buffer, which travel in one transfer."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from lowroll.checkpoint import TensorHeader
from lowroll.errors import LowrollError, short_message
from lowroll.weights.policy import NamedTensors

BUCKET_BYTES = 2**27


@dataclass
class Bucket:
    """Some tensors of an update, copied into a buffer of bytes.

    Attributes:
        buffer: the memory, of which the first `nbytes` are in use.
        headers: the tensors' names, types and shapes.
        offsets: where each of them begins.
    """

    buffer: Tensor
    headers: list[TensorHeader] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    nbytes: int = 0

    @property
    def data(self) -> Tensor:
        """The bytes that are sent."""
        return self.buffer[: self.nbytes]

    @property
    def names(self) -> list[str]:
        return [header.name for header in self.headers]

    @property
    def dtype_names(self) -> list[str]:
        return [str(header.dtype).removeprefix("torch.") for header in self.headers]

    def add(self, header: TensorHeader, tensor: Tensor, offset: int) -> None:
        """Copy a contiguous tensor into the buffer."""
        self.nbytes = offset + header.nbytes
        self.buffer[offset : self.nbytes].copy_(tensor.view(-1).view(torch.uint8))
        self.headers.append(header)
        self.offsets.append(offset)


class BucketTransport(Protocol):
    """A carrier of buckets into the ranks of a server, which loads each as it arrives.

    Attributes:
        device: where it takes the buckets from.
        alignment: the server expects each tensor at the next multiple of this many bytes.
    """

    device: torch.device
    alignment: int

    def send(self, bucket: Bucket) -> None:
        """Deliver a bucket, and return when the server has loaded it."""

    def close(self) -> None:
        """Release what the server holds for this transport."""


def fill_buckets(
    tensors: NamedTensors, headers: Mapping[str, TensorHeader], device: torch.device, alignment: int
) -> Iterator[Bucket]:
    """Copy tensors into buckets, which hold `BUCKET_BYTES` unless one block needs more.

    A block, such as an expert or a layer's attention, is kept in one bucket: SGLang fuses some of
    attention's matrices only if they come together, and otherwise drops them.
    """
    still_to_come = Counter[str]()
    for header in headers.values():
        still_to_come[_block_of(header.name)] += header.nbytes + alignment
    bucket = None
    for name, tensor in tensors:
        header = headers[name]
        block = _block_of(name)
        offset = -(-bucket.nbytes // alignment) * alignment if bucket else 0
        has_room = bucket and offset + still_to_come[block] <= len(bucket.buffer)
        # The server views the bytes as the tensor's type, which needs that type's alignment.
        if not (bucket and has_room and offset % header.dtype.itemsize == 0):
            if bucket:
                yield bucket
            size = min(max(BUCKET_BYTES, still_to_come[block]), still_to_come.total())
            bucket = Bucket(torch.empty(size, dtype=torch.uint8, device=device))
            offset = 0
        bucket.add(header, tensor, offset)
        still_to_come[block] -= header.nbytes + alignment
    if bucket:
        yield bucket


def _block_of(name: str) -> str:
    """Return the parent of the module that holds a tensor."""
    return ".".join(name.split(".")[:-2])


def in_background(work: Callable[[], object], device: torch.device) -> Future[None]:
    """Start work for a device on a thread that does not keep the process from exiting."""
    outcome = Future[None]()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def with_collective(
    request: Callable[[], object], collective: Callable[[], object], device: torch.device
) -> None:
    """Make a request while another thread runs this side of the collective that it starts.

    The server answers only after its own side has ended, or if it refuses to start. The other
    thread then waits until its timeout, and the group is of no further use.
    """
    outcome = in_background(collective, device)
    request()
    try:
        outcome.result()
    except RuntimeError as error:
        raise LowrollError(f"The broadcast failed: {short_message(error)}") from error


def send_buckets(buckets: Iterator[Bucket], transport: BucketTransport) -> int:
    """Send each bucket while the next is filled, so that two exist at once. Return their size."""
    nbytes = 0
    in_flight = None
    try:
        for bucket in buckets:
            if in_flight:
                in_flight.result()
            in_flight = in_background(partial(transport.send, bucket), transport.device)
            nbytes += bucket.nbytes
    except Exception:
        if in_flight:  # The server must be out of this transfer before it is asked to recover.
            wait([in_flight])
        raise
    if in_flight:
        in_flight.result()
    return nbytes
