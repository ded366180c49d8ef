"""Updates of a vLLM server, by whichever transport it and this process can run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lowroll.checkpoint.writer.layout import Layout
from lowroll.compat.launch import VLLM_BACKEND, VLLM_WORKER
from lowroll.compat.releases import VllmRelease
from lowroll.errors import LowrollError
from lowroll.planning import Plan
from lowroll.policy.lora import LoraPolicy
from lowroll.remote.external import sync_check
from lowroll.remote.external.buckets import BucketTransport
from lowroll.remote.external.checksums import Checksums
from lowroll.remote.external.updater import (
    MEMORY_TAGS,
    ServedModel,
    SyncOptions,
    WeightUpdater,
    parse_version,
)
from lowroll.remote.http import HttpClient, NotFound
from lowroll.remote.vllm import transports
from lowroll.remote.vllm.adapter_files import for_served_model
from lowroll.remote.vllm.adapters import AdapterRoutes, ServedAdapter
from lowroll.remote.vllm.session import PluginSession, UpdateSession
from lowroll.remote.vllm.stream import StreamTransport
from lowroll.sync import Sender, UpdateInfo
from lowroll.utils.isolation import warn
from lowroll.weights.lora import Lora
from lowroll.weights.policy import NamedTensors, Policy

_OWN_BACKENDS = {"nccl": "broadcast", "ipc": "ipc"}  # and the transport that each of them takes
_CHECKSUM_KEY = re.compile(r"dp(\d+):(.*:)(.*)")
_AS_PLANNED = "as `lowroll plan --target vllm` shows"


class VllmUpdater(WeightUpdater):
    """The updater for vLLM, with or without lowroll's plugin.

    Args:
        trial_logprobs: `served.probe_logprobs`, for the adapters whose name it is given first.

    Attributes:
        adapter: the adapters in use, as last seen.
    """

    def __init__(
        self,
        http: HttpClient,
        served: ServedModel,
        options: SyncOptions,
        trial_logprobs: Callable[[str, list[int], int], Tensor],
    ) -> None:
        super().__init__(http, served, options)
        self.adapter: ServedAdapter | None = None
        self._trial_logprobs = trial_logprobs
        self._last_label = 0  # which stands in for a server that keeps no version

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
        return self._fetch_served()[0]

    def refresh(self) -> None:
        self.version, self.adapter = self._fetch_served()

    def _fetch_served(self) -> tuple[int, ServedAdapter | None]:
        """Ask for the version and the adapters in use. Their name holds their version."""
        version = self._last_label
        if self._keeps_version:
            version = parse_version(self._http.fetch("/weight_info").get("weight_version"))
        adapter = max(self._adapters.accepted(), default=None)
        return max(version, adapter.version if adapter else 0), adapter

    @property
    def _keeps_version(self) -> bool:
        return bool(self.config) and self._release.has_weight_version

    # Adapters.

    @cached_property
    def _adapters(self) -> AdapterRoutes:
        return AdapterRoutes(self._http, self.config, self._options.folder)

    def _sync_adapters(self, policy: Policy, lora: Lora, running: str) -> int:
        """Try adapters beside those in use, and switch to them only if they pass every check."""
        if running == "abort" and not self.config:
            raise LowrollError(
                f"{self._http.url} aborts requests only with VLLM_SERVER_DEV_MODE=1."
            )
        if lora.factors:
            self._adapters.check_server(lora)
            lora = for_served_model(lora, self._layout.plan)
        self.wake()
        if self.error or (self.config and self._is_paused()):
            problem = self.error or f"{self._http.url} is paused, and may hold half an update."
            raise LowrollError(f"{problem} Sync a whole model before any adapters.")
        self.refresh()
        version = self.version + 1
        if lora.factors:
            self._replace_adapters(policy, lora, running, version)
        else:
            with self._between_requests(running):
                self._set_version(version)
                self.version = version
            for check in self._sync_checks:
                check.last_served = check.last_expected = None
        nbytes = sum(tensor.numel() for tensor in lora.tensors) * torch.float32.itemsize
        self.last_update = UpdateInfo(version, False, nbytes)
        return version

    def _replace_adapters(self, policy: Policy, lora: Lora, running: str, version: int) -> None:
        plan, ids = self._layout.plan, self._probe_ids
        expected = sync_check.policy_logprobs(policy, ids, self._http.url)
        modules = policy.modules() if isinstance(policy, torch.nn.Module) else ()
        plans = [plan, *(module.plan for module in modules if isinstance(module, LoraPolicy))]
        coarsest = min(plans, key=sync_check.fewest_bits)
        self._adapters.check_applied(lora, plan, lambda name: self._trial_logprobs(name, ids, 0))
        with self._adapters.on_trial(lora, plan) as (name, path):
            for replica, check in enumerate(self._sync_checks):
                try:
                    check.verify(expected, coarsest, self._trial_logprobs(name, ids, replica))
                except sync_check.WrongWeights as error:
                    raise LowrollError(
                        f"{error} The adapters may be for another model. The old ones still serve."
                    ) from error
            with self._between_requests(running):
                self.adapter = self._adapters.accept(path, lora, plan, version)
                self.version = version

    @contextmanager
    def _between_requests(self, running: str) -> Iterator[None]:
        """Wait until none of this connection's requests is open, as none can change adapters."""
        with self.gate.closed(drain=False):
            if running == "abort":
                self._pause(running)
                self._http.post("/resume")
            with self.gate.closed(drain=True):
                yield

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
        """Label the weights, and unload the adapters, which belonged to an earlier version."""
        self._adapters.unload_all()
        self.adapter = None
        if self._keeps_version:
            self._commit("/update_weight_version", {"new_version": str(version)}, version)
        self._last_label = version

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
