"""Measuring and allocating memory, and refusing work that does not fit in it."""

import gc
import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from lowroll.errors import LowrollError

HOST = torch.device("cpu")
"""The device of host memory. Any other counts as a GPU."""

_PAGE = 4096
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, and the line of memory.stat that counts what it cannot drop: v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def available() -> int:
    """Return the bytes that this process can still take, within its container and `ulimit -v`."""
    room = [psutil.virtual_memory().available]
    for limit, statistics, held in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # not in a container, or it has no limit
            lines = (_CGROUP / statistics).read_text().splitlines()
            used = dict(line.split() for line in lines)[held]
            room.append(int((_CGROUP / limit).read_text()) - int(used))
    if psutil.LINUX:
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            room.append(address_space - process.memory_info().vms)
    return max(0, min(room))


def available_on(device: torch.device | None) -> int:
    """Return the bytes that torch may still take on a device, with those that it has cached."""
    if device is None or device.type != "cuda":
        return available()
    free, total = torch.cuda.mem_get_info(device)
    limit = int(total * torch.cuda.get_per_process_memory_fraction(device))
    most = min(free + torch.cuda.memory_reserved(device), limit)
    return max(0, most - torch.cuda.memory_allocated(device))


def cached_on(device: torch.device) -> int:
    """Return the bytes that torch's allocator holds on a GPU, and no tensor uses."""
    if device.type != "cuda":
        return 0
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def used_on(device: torch.device) -> int:
    """Return the bytes of a GPU that are taken, by this process or by any other."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def release(device: torch.device) -> None:
    """Hand a GPU's driver what garbage and torch's allocator hold. No graph may be in capture."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


def host_zeros(shape: Sequence[int], dtype: torch.dtype, room: int = 0) -> torch.Tensor:
    """Allocate zeros from the start of a page, and `room` bytes more. They take memory once used.

    Unlike torch, NumPy asks for huge pages, in which scattered reads are much faster.
    """
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device=HOST)
    memory = np.zeros(size + _PAGE + room, np.uint8)
    # The room is part of the tensor's storage, so that a copy has it too.
    data = torch.from_numpy(memory[-memory.ctypes.data % _PAGE :])[:size]
    return data.view(dtype).view(*shape)


def format_bytes(nbytes: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes:.0f} B"


def require(nbytes: int, what: str, remedy: str, device: torch.device | None = None) -> None:
    """Refuse `what` unless `nbytes` are free on the device, which by default is the host."""
    room = available_on(device)
    if nbytes > room:
        raise LowrollError(
            f"Not enough memory: {what} needs {format_bytes(nbytes)}, and {format_bytes(room)} is "
            f"available. {remedy}"
        )


@contextmanager
def translate_out_of_memory(doing: str, remedy: str) -> Iterator[None]:
    """Turn torch's out-of-memory error into a refusal. This also decorates.

    The frames below are cleared, or the error would keep their tensors for as long as it is held.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
        raise LowrollError(f"The GPU ran out of memory while {doing}. {remedy}") from error
