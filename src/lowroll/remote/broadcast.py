"""The first rank of the process group that SGLang joins for updates."""

import secrets
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from lowroll.utils.devices import resolve_device

distributed: Any = torch.distributed  # its stubs lack the stores and the backends
_JOIN = timedelta(minutes=5)


class Broadcaster:
    """Listens on the address that faces `host`. It leaves the trainer's own groups alone."""

    def __init__(self, host: str, size: int, device: str, timeout: float) -> None:
        self._device, self._size, self._timeout = (
            resolve_device(device),
            size,
            timedelta(seconds=timeout),
        )
        self.name = f"lowroll-{secrets.token_hex(4)}"
        self.backend = "gloo" if self._device.type == "cpu" else "nccl"
        family, *_, facing = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(facing)  # which sends nothing
            listener = socket.create_server((route.getsockname()[0], 0), family=family)
        self.address, self.port = listener.getsockname()[:2]
        self._store = distributed.TCPStore(
            *(self.address, self.port, size, True, _JOIN),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def join(self) -> None:
        store = self._store
        # The prefixes that SGLang and then torch give the store on the other side.
        for prefix in (self.name, f"{self.name}/", f"{self._device.type}/"):
            store = distributed.PrefixStore(prefix, store)
        if self.backend == "nccl":
            self._group = distributed.ProcessGroupNCCL(store, 0, self._size)
            return
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=self.address)]
        options._timeout = self._timeout
        self._group = distributed.ProcessGroupGloo(store, 0, self._size, options)

    def send(self, data: Tensor) -> None:
        self._group.broadcast(data.to(self._device), 0).wait()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
