"""The carriers of buckets into vLLM, in the packed layout of its `nccl` and `ipc` backends."""

import base64
import importlib.util
import pickle
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from lowroll.remote.external.buckets import Bucket, with_collective
from lowroll.remote.vllm.session import UpdateSession
from lowroll.utils.broadcast import BroadcastGroup, listen_facing
from lowroll.utils.devices import resolve_device

_ONE_TRANSFER = 2**40  # as the size of vLLM's buffer, so that it never splits a bucket


def lacks_for_nccl() -> str:
    """Name what this process lacks for vLLM's NCCL backend. Return "" if it has everything."""
    if not torch.cuda.is_available():
        return "a GPU"
    return "" if importlib.util.find_spec("vllm") else "the vllm package"


def gpu_uuid(index: int) -> str:
    """Return the identifier by which vLLM tells GPUs apart between processes."""
    return str(torch.cuda.get_device_properties(index).uuid)


def _describe(bucket: Bucket) -> dict[str, Any]:
    # Some releases cannot unpack a scalar, and all their loaders take one value as a vector.
    shapes = [list(header.shape) or [1] for header in bucket.headers]
    return {"names": bucket.names, "dtype_names": bucket.dtype_names, "shapes": shapes}


class NcclTransport:
    """A broadcast to all of a server's `num_ranks` ranks, on a communicator that vLLM makes."""

    backend = "nccl"

    def __init__(self, session: UpdateSession, num_ranks: int) -> None:
        self.device = resolve_device("cuda" if self.backend == "nccl" else "cpu")
        self.alignment = session.release.packed_alignment
        self._session = session
        self._world_size = num_ranks + 1
        packing = {"packed": True, "packed_buffer_size_bytes": _ONE_TRANSFER}
        packs_by_group = session.release.packs_by_group("nccl")
        self._packing = {} if packs_by_group else packing

        address, port = self._listen()
        self._rendezvous = {"master_address": address, "master_port": port}
        self._rendezvous["world_size"] = self._world_size
        init_info = self._rendezvous | {"rank_offset": 1} | (packing if packs_by_group else {})
        request = partial(session.init_backend, self.backend, init_info)
        with_collective(request, self._join, self.device)

    def send(self, bucket: Bucket) -> None:
        request = partial(self._session.load_bucket, _describe(bucket) | self._packing)
        with_collective(request, partial(self._broadcast, bucket.data), self.device)

    def close(self) -> None:
        """Do nothing, as vLLM replaces its group when the next is formed."""

    def _listen(self) -> tuple[str, Any]:
        with listen_facing(self._session.http.host) as listener:  # vLLM opens the port itself
            return listener.getsockname()[:2]

    def _join(self) -> None:
        """Join by the installed vLLM's own function, which its oldest release has in a class."""
        engines = importlib.import_module("vllm.distributed.weight_transfer.nccl_engine")
        owner = engines.NCCLWeightTransferEngine
        if not hasattr(owner, "trainer_init"):
            owner = importlib.import_module("vllm.distributed.weight_transfer.nccl_common")
        self._communicator = owner.trainer_init(self._rendezvous)

    def _broadcast(self, data: torch.Tensor) -> None:
        stream = torch.cuda.current_stream()
        self._communicator.broadcast(data, src=0, stream=stream)
        stream.synchronize()


class GlooTransport(NcclTransport):
    """The twin of `NcclTransport` for vLLM on a CPU, with the same messages and the same bytes."""

    backend = "gloo"

    def _listen(self) -> tuple[str, Any]:
        self._group = BroadcastGroup.lead(self._session.http.host, self._world_size)
        return self._group.address, self._group.port

    def _join(self) -> None:
        self._group.join(self.device, self._session.http.timeout)

    def _broadcast(self, data: torch.Tensor) -> None:
        self._group.broadcast(data)


class IpcTransport:
    """Shared GPU memory: a bucket is copied to each of the GPUs, and their ranks map it.

    Args:
        session: the server's routes.
        gpus: the indices of the server's GPUs in this process.
    """

    def __init__(self, session: UpdateSession, gpus: list[int]) -> None:
        self.device = resolve_device("cuda")
        self.alignment = session.release.packed_alignment
        self._session = session
        self._gpus = gpus
        packs_by_group = session.release.packs_by_group("ipc")
        self._packing = {} if packs_by_group else {"packed": True}
        session.init_backend("ipc", {"packed": True} if packs_by_group else {})

    def send(self, bucket: Bucket) -> None:
        copies = {gpu: bucket.data.to(torch.device("cuda", gpu)) for gpu in self._gpus}
        handles = {}
        for gpu, copy in copies.items():
            torch.cuda.synchronize(gpu)
            _, handles[gpu_uuid(gpu)] = reduce_tensor(copy)
        update_info = _describe(bucket) | self._packing
        update_info["ipc_handles_pickled"] = base64.b64encode(pickle.dumps(handles)).decode()
        if self.alignment > 1:  # These releases take a stream of chunks, of which this is the one.
            update_info |= {"chunk_capacity": _ONE_TRANSFER, "last": True}
        else:
            update_info["tensor_sizes"] = [header.nbytes for header in bucket.headers]
        self._session.load_bucket(update_info)
        torch.cuda.ipc_collect()

    def close(self) -> None:
        """Do nothing, as no memory stays shared between updates."""
