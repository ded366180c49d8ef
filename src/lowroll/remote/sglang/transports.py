"""The carriers of buckets into SGLang, as what it calls a flattened bucket."""

import base64
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import torch
import torch.multiprocessing

from lowroll.remote.external.buckets import Bucket, with_collective
from lowroll.remote.http import HttpClient
from lowroll.utils.broadcast import BroadcastGroup

_AS_BUCKET = {"load_format": "flattened_bucket", "flush_cache": False}


class DistributedTransport:
    """A broadcast to a server's `num_ranks` ranks: by NCCL, or on a CPU by gloo."""

    alignment = 1

    def __init__(self, http: HttpClient, device: torch.device, num_ranks: int) -> None:
        self.device = device
        self._http = http
        self._name = f"lowroll-{secrets.token_hex(4)}"
        self._group = BroadcastGroup.lead(http.host, num_ranks + 1)
        body = {
            "master_address": self._group.address,
            "master_port": self._group.port,
            "rank_offset": 1,
            "world_size": num_ranks + 1,
            "group_name": self._name,
            "backend": "gloo" if device.type == "cpu" else "nccl",
        }
        # These are the prefixes that SGLang and then torch give the store on the other side.
        prefixes = (self._name, f"{self._name}/", f"{device.type}/")
        join = partial(self._group.join, device, http.timeout, prefixes)
        with_collective(partial(http.post, "/init_weights_update_group", body), join, device)

    def send(self, bucket: Bucket) -> None:
        body = {
            "names": bucket.names,
            "dtypes": bucket.dtype_names,
            "shapes": [list(header.shape) for header in bucket.headers],
            "group_name": self._name,
        }
        request = partial(self._http.post, "/update_weights_from_distributed", body | _AS_BUCKET)
        with_collective(request, partial(self._group.broadcast, bucket.data), self.device)

    def close(self) -> None:
        self._http.post("/destroy_weights_update_group", {"group_name": self._name})


class TensorTransport:
    """Shared memory: a bucket is copied to the device of each rank, which is sent a handle to it.

    Args:
        http: the connection to a server on this machine.
        device: where buckets are filled.
        rank_devices: each rank's device. Both sides must number their GPUs alike.
    """

    alignment = 1

    def __init__(
        self, http: HttpClient, device: torch.device, rank_devices: list[torch.device]
    ) -> None:
        self.device = device
        self._http = http
        self._rank_devices = rank_devices

    def send(self, bucket: Bucket) -> None:
        metadata = [
            SimpleNamespace(
                name=header.name,
                shape=torch.Size(header.shape),
                dtype=header.dtype,
                start_idx=offset,
                end_idx=offset + header.nbytes,
                numel=header.nbytes,
            )
            for header, offset in zip(bucket.headers, bucket.offsets, strict=True)
        ]
        copies = [bucket.data.to(device) for device in self._rank_devices]
        handles = []
        with _shared_by_name():
            for copy in copies:
                if copy.is_cuda:
                    torch.cuda.synchronize(copy.device)
                handle = ForkingPickler.dumps({"flattened_tensor": copy, "metadata": metadata})
                handles.append(base64.b64encode(handle).decode())
        body = {"serialized_named_tensors": handles} | _AS_BUCKET
        self._http.post("/update_weights_from_tensor", body)
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()

    def close(self) -> None:
        """Do nothing, as no memory stays shared between updates."""


@contextmanager
def _shared_by_name() -> Iterator[None]:
    """Share the host's memory by name, as torch's default reaches only a process's relatives."""
    strategy = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)
