"""The trainer's end of the process group over which SGLang takes updates."""

import secrets
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from lowroll.utils.devices import resolve_device

distributed: Any = torch.distributed  # its stubs lack the stores and the backends
_JOIN_TIMEOUT = timedelta(minutes=5)


class Broadcaster:
    """Rank 0 of a process group, which listens on the local address that faces `host`.

    The group is built by hand, so that the trainer's own groups are left alone.
    """

    def __init__(self, host: str, world_size: int, device: str, timeout: float) -> None:
        self._device = resolve_device(device)
        self._world_size = world_size
        self._timeout = timedelta(seconds=timeout)
        self.name = f"lowroll-{secrets.token_hex(4)}"
        self.backend = "gloo" if self._device.type == "cpu" else "nccl"
        family, *_, peer = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(peer)  # sends nothing, but picks the local address
            listener = socket.create_server((route.getsockname()[0], 0), family=family)
        self.address, self.port = listener.getsockname()[:2]
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        self._store = distributed.TCPStore(
            self.address, self.port, world_size, is_master=True, timeout=_JOIN_TIMEOUT, **options
        )

    def join(self) -> None:
        """Form the group, which waits for the server's ranks."""
        store = self._store
        # The prefixes that SGLang and then torch give the store on the other side.
        for prefix in (self.name, f"{self.name}/", f"{self._device.type}/"):
            store = distributed.PrefixStore(prefix, store)
        if self.backend == "nccl":
            self._group = distributed.ProcessGroupNCCL(store, 0, self._world_size)
            return
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=self.address)]
        options._timeout = self._timeout
        self._group = distributed.ProcessGroupGloo(store, 0, self._world_size, options)

    def send(self, data: Tensor) -> None:
        """Broadcast a tensor, and wait until it has left."""
        self._group.broadcast(data.to(self._device), 0).wait()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
