"""Updates of a vLLM server, by whichever transport it and this process can run."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from lowroll.checkpoint.writer.layout import Layout
from lowroll.compat.launch import VLLM_BACKEND, VLLM_WORKER
from lowroll.compat.releases import VllmRelease
from lowroll.errors import LowrollError
from lowroll.planning import Plan
from lowroll.remote.external.buckets import BucketTransport
from lowroll.remote.external.checksums import Checksums
from lowroll.remote.external.updater import MEMORY_TAGS, WeightUpdater, parse_version
from lowroll.remote.http import NotFound
from lowroll.remote.vllm import transports
from lowroll.remote.vllm.session import PluginSession, UpdateSession
from lowroll.remote.vllm.stream import StreamTransport
from lowroll.sync import Sender
from lowroll.utils.isolation import warn
from lowroll.weights.policy import NamedTensors

_OWN_BACKENDS = {"nccl": "broadcast", "ipc": "ipc"}  # and the transport that each of them takes
_CHECKSUM_KEY = re.compile(r"dp(\d+):(.*:)(.*)")
_AS_PLANNED = "as `lowroll plan --target vllm` shows"


class VllmUpdater(WeightUpdater):
    """The updater for vLLM, with or without lowroll's plugin."""

    @cached_property
    def config(self) -> dict[str, Any]:
        """The server's `VllmConfig`, which is empty outside its development mode."""
        try:
            return self._http.fetch("/server_info?config_format=json")["vllm_config"]
        except NotFound:
            return {}

    @cached_property
    def _release(self) -> VllmRelease:
        return VllmRelease.parse(self._http.fetch("/version").get("version"))

    @property
    def replicas(self) -> int:
        return self.config.get("parallel_config", {}).get("data_parallel_size", 1)

    def fetch_version(self) -> int:
        if not (self.config and self._release.has_weight_version):
            return self.version  # which counts this connection's syncs
        return parse_version(self._http.fetch("/weight_info").get("weight_version"))

    # Choosing a transport.

    def _check_server(self) -> None:
        if not self.config:
            raise LowrollError(
                f"{self._http.url} takes no updates. Start it with VLLM_SERVER_DEV_MODE=1, "
                f"{_AS_PLANNED}."
            )
        self._release.check_known()
        if self._folder or self._transport_name == "http" or self._is_on_cpu:
            return
        if self._transport_name == "broadcast" and (lacking := transports.lacks_for_nccl()):
            raise LowrollError(f"An update of {self._http.url} by NCCL needs {lacking} here.")

    @property
    def _backend(self) -> str | None:
        return (self.config.get("weight_transfer_config") or {}).get("backend")

    @property
    def _is_on_cpu(self) -> bool:
        return self.config.get("device_config", {}).get("device") == "cpu"

    @cached_property
    def _session(self) -> UpdateSession:
        if self._backend in _OWN_BACKENDS:
            return UpdateSession(self._http, self._release)
        return self._plugin

    @cached_property
    def _plugin(self) -> PluginSession:
        worker = self.config["parallel_config"].get("worker_extension_cls")
        if (self._backend, worker) != (VLLM_BACKEND, VLLM_WORKER):
            raise LowrollError(
                f"{self._http.url} runs without lowroll's plugin, and with neither of vLLM's own "
                f"backends nccl and ipc. Start it {_AS_PLANNED}, or connect with a folder= that "
                "both sides can reach."
            )
        return PluginSession(self._http, self._release)

    @cached_property
    def _transport_name(self) -> str:
        """The transport that was asked for, or else the fastest that can run."""
        wanted = self._options.transport
        if wanted == "ipc" and self._is_on_cpu:
            raise LowrollError(f"{self._http.url} runs on a CPU, and vLLM's ipc needs GPUs.")
        if only := _OWN_BACKENDS.get(self._backend or ""):
            if wanted not in (None, only):
                raise LowrollError(
                    f"{self._http.url} runs vLLM's {self._backend} backend, which takes only the "
                    f"transport {only}. For {wanted}, start it {_AS_PLANNED}."
                )
            return only
        gpus = [worker["gpu"] for worker in self._plugin.call("lowroll_health")]
        if wanted or self._is_on_cpu:
            return wanted or "http"
        if lacking := transports.lacks_for_nccl():
            obstacle = f"NCCL needs {lacking} here"
        elif transports.gpu_uuid(torch.cuda.current_device()) in gpus:
            obstacle = "NCCL cannot run within one GPU; for that, connect with transport='ipc'"
        else:
            return "broadcast"
        warn(f"Updates of {self._http.url} go by HTTP, which is slow, as {obstacle}.")
        return "http"

    @property
    def _uses_buckets(self) -> bool:
        return self._folder is None and self._transport_name != "http"

    @cached_property
    def _bucket_layout(self) -> Layout:
        return self._layout.for_vllm_reload()

    def _open_transport(self) -> BucketTransport:
        if self._transport_name == "ipc":
            return transports.IpcTransport(self._session, self._shared_gpus())
        num_ranks = self._http.fetch("/get_world_size")["world_size"]
        transport = transports.GlooTransport if self._is_on_cpu else transports.NcclTransport
        return transport(self._session, num_ranks)

    def _shared_gpus(self) -> list[int]:
        """Find the server's GPUs among this process's. If it cannot name them, take them all."""
        visible = {transports.gpu_uuid(index): index for index in range(torch.cuda.device_count())}
        served = list(visible)
        if self._backend == VLLM_BACKEND and self.replicas == 1:
            served = [worker["gpu"] for worker in self._plugin.call("lowroll_health")]
        if not (served and visible.keys() >= set(served)):
            raise LowrollError(f"For ipc, this process must see every GPU of {self._http.url}.")
        return [visible[uuid] for uuid in served]

    # Loading.

    def _load(self, tensors: NamedTensors, running: str, delta: bool, version: int) -> Plan:
        if self._found_paused and self._can_sleep and not self.error:
            self._asleep = list(MEMORY_TAGS)  # as it may be, by another client's doing
        if self._folder or self._uses_buckets:
            return super()._load(tensors, running, delta, version)
        self._checksum_check.forget()
        # Only the first replica says what it holds, so a delta might not fit the others.
        self._sender.send(tensors, running, delta and self.replicas == 1)
        with self._paused(running, version):
            self._plugin.start()  # only now, as vLLM lends an update the memory that a pause frees
            self._plugin.finish()
            self._set_version(version)
        self.last_update = self._sender.last_update
        return self._sender.plan

    @cached_property
    def _sender(self) -> Sender:
        return Sender(StreamTransport(self._plugin))

    def _begin_update(self, after_failure: bool) -> None:
        self._session.start(after_failure)

    def _end_update(self) -> None:
        self._session.finish()

    def _load_checkpoint(self, path: str, version: int) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        self._http.post("/collective_rpc", reload)
        self._set_version(version)

    def _set_version(self, version: int) -> None:
        if self._release.has_weight_version:
            self._commit("/update_weight_version", {"new_version": str(version)}, version)

    def _fetch_checksums(self) -> Checksums | None:
        if not self._release.has_checksums:
            return None
        checksums: Checksums = defaultdict(dict)
        answer = self._http.post("/weight_checker", {"action": "checksum"})
        for key, checksum in answer["checksums"].items():
            if parts := _CHECKSUM_KEY.fullmatch(key):
                replica, rank, name = parts.groups()
                checksums[int(replica)][rank, name] = checksum
        return checksums

    # Pausing and sleeping.

    @property
    def _can_sleep(self) -> bool:
        return bool(self.config.get("model_config", {}).get("enable_sleep_mode"))

    def _is_paused(self) -> bool:
        return self._http.fetch("/is_paused")["is_paused"]

    def _pause(self, running: str) -> None:
        self._http.post(f"/pause?mode={running}")

    def _resume(self) -> None:
        answer = self._http.post("/reset_prefix_cache?reset_running_requests=true")
        if isinstance(answer, dict) and answer.get("success") is False:
            raise LowrollError(f"{self._http.url} could not clear its cache of the old prefixes.")
        self._http.post("/resume")

    def _release_memory(self, tags: Sequence[str]) -> None:
        if not self._can_sleep:
            raise LowrollError(
                f"{self._http.url} cannot sleep. Start it as `lowroll plan --target vllm "
                "--colocate` shows."
            )
        self._http.post("/sleep?level=1")

    def _resume_memory(self, tags: Sequence[str]) -> None:
        self._http.post("/wake_up?" + "&".join(f"tags={tag}" for tag in tags))
