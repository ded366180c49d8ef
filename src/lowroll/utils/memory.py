"""Refusing work that will not fit in memory, before it starts."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lowroll.errors import LowrollError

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
    """Return the free bytes of a device, with those that torch's allocator has cached."""
    if device is None or device.type != "cuda":
        return available()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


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
