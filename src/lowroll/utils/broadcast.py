"""A process group between a trainer and a server's ranks, which leaves their own groups alone."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor

distributed: Any = torch.distributed  # its stubs lack the stores and the backends
_JOIN_TIMEOUT = timedelta(minutes=5)


def listen_facing(host: str) -> socket.socket:
    """Listen at a free port, on the local address from which `host` is reached."""
    family, *_, peer = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(peer)  # sends nothing, but picks the local address
        return socket.create_server((route.getsockname()[0], 0), family=family)


class BroadcastGroup:
    """One rank of a group in which rank 0 broadcasts: by gloo on a CPU, and by NCCL on a GPU.

    Attributes:
        address, port: where rank 0 listens.
    """

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.address: str = store.host
        self.port: int = store.port
        self._store = store
        self._rank = rank
        self._world_size = world_size

    @classmethod
    def lead(cls, host: str, world_size: int) -> Self:
        """Make rank 0, which listens for the ranks on `host`."""
        listener = listen_facing(host)
        address, port = listener.getsockname()[:2]
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = distributed.TCPStore(
            address, port, world_size, is_master=True, timeout=_JOIN_TIMEOUT, **options
        )
        return cls(store, 0, world_size)

    @classmethod
    def follow(cls, address: str, port: int, rank: int, world_size: int) -> Self:
        """Make one of the other ranks."""
        return cls(distributed.TCPStore(address, port, timeout=_JOIN_TIMEOUT), rank, world_size)

    def join(self, device: torch.device, timeout: float, prefixes: Sequence[str] = ()) -> None:
        """Wait for the other ranks, which must put the same `prefixes` on the store's keys."""
        store = self._store
        for prefix in prefixes:
            store = distributed.PrefixStore(prefix, store)
        group_class = distributed.ProcessGroupGloo
        if device.type == "cpu":
            options = group_class._Options()
            with listen_facing(self.address) as local:
                options._devices = [group_class.create_device(hostname=local.getsockname()[0])]
        else:
            group_class = distributed.ProcessGroupNCCL
            options = group_class.Options()
        options._timeout = timedelta(seconds=timeout)
        self._group = group_class(store, self._rank, self._world_size, options)

    def broadcast(self, data: Tensor) -> None:
        """Send a tensor from rank 0 into that of every other rank, and wait until that is done."""
        self._group.broadcast(data, 0).wait()
        if data.is_cuda:
            torch.cuda.synchronize(data.device)
