"""Updates of an SGLang server."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from lowroll.compat.releases import SglangRelease
from lowroll.errors import LowrollError
from lowroll.remote.external.buckets import BucketTransport
from lowroll.remote.external.checksums import Checksums
from lowroll.remote.external.updater import WeightUpdater, parse_version
from lowroll.remote.sglang.transports import DistributedTransport, TensorTransport
from lowroll.utils.devices import resolve_device


class SglangUpdater(WeightUpdater):
    """The updater for SGLang, which needs nothing of lowroll on the server's side."""

    @cached_property
    def info(self) -> dict[str, Any]:
        """The arguments that the server was started with, and its version."""
        return self._http.fetch("/server_info")

    @cached_property
    def _release(self) -> SglangRelease:
        return SglangRelease.parse(self.info.get("version"))

    @property
    def replicas(self) -> int:
        return self.info.get("dp_size", 1)

    def fetch_version(self) -> int:
        return parse_version(self._http.fetch("/model_info").get("weight_version"))

    def _check_server(self) -> None:
        url = self._http.url
        self._release.check_known()
        self._release.check_reloadable(self._layout.plan, from_disk=bool(self._folder))
        if self._folder:
            return
        if self._options.transport == "http":
            raise LowrollError(f"{url} is SGLang, which takes the transports broadcast and ipc.")
        # With data-parallel attention, the replicas are made of the tensor-parallel ranks.
        has_more_ranks = self.replicas > 1 and not self.info.get("enable_dp_attention")
        if has_more_ranks or self.info.get("pp_size", 1) > 1:
            raise LowrollError(
                f"{url} has data- or pipeline-parallel ranks, which a broadcast does not reach. "
                "Connect with a folder= that both sides can reach."
            )

    def _open_transport(self) -> BucketTransport:
        device = resolve_device(self.info.get("device") or "cuda")
        num_ranks = self.info["tp_size"]
        if self._options.transport != "ipc":
            return DistributedTransport(self._http, device, num_ranks)
        if device.type == "cpu":
            return TensorTransport(self._http, device, [device] * num_ranks)
        first = self.info.get("base_gpu_id", 0)
        gpus = [first + rank * self.info.get("gpu_id_step", 1) for rank in range(num_ranks)]
        if self.info.get("nnodes", 1) > 1 or max(gpus) >= torch.cuda.device_count():
            raise LowrollError(f"For ipc, this process must see every GPU of {self._http.url}.")
        return TensorTransport(self._http, device, [torch.device("cuda", gpu) for gpu in gpus])

    def _is_paused(self) -> bool:
        return not self._http.is_ok("/ready")  # The oldest releases cannot tell.

    def _pause(self, running: str) -> None:
        self._http.post("/pause_generation", {"mode": "abort" if running == "abort" else "retract"})

    def _resume(self) -> None:
        self._http.post("/continue_generation", {})

    def _begin_update(self, after_failure: bool) -> None:
        if not self._release.has_sessions:
            return
        try:
            self._http.post("/begin_weight_update", {})
        except LowrollError:  # An update that broke off is still open.
            with suppress(LowrollError):
                self._http.post("/end_weight_update", {})
            self._http.post("/begin_weight_update", {})

    def _end_update(self) -> None:
        if self._release.has_sessions:
            self._http.post("/end_weight_update", {})
        self._http.post("/flush_cache")

    def _load_checkpoint(self, path: str, version: int) -> None:
        body = {"model_path": path, "flush_cache": True, "weight_version": str(version)}
        self._commit("/update_weights_from_disk", body, version)

    def _set_version(self, version: int) -> None:
        body = {"new_version": str(version), "abort_all_requests": False}
        self._commit("/update_weight_version", body, version)

    def _fetch_checksums(self) -> Checksums | None:
        if self.info.get("device") == "cpu":  # Its checksums are CUDA kernels.
            return None
        checksums: Checksums = defaultdict(dict)
        for rank in self._http.post("/weights_checker", {"action": "checksum"})["ranks"]:
            # Later releases give a list, whose first item is for the model, not for its drafter.
            place = rank["parallelism_info"]
            place = place[0] if isinstance(place, list) else place
            label = f"pp{place['pp_rank']}:tp{place['tp_rank']}"
            replica = 0 if self.info.get("enable_dp_attention") else place["dp_rank"] or 0
            for name, checksum in rank["checksums"].items():
                checksums[replica][label, name] = checksum
        return checksums

    def _release_memory(self, tags: Sequence[str]) -> None:
        needed = ("enable_memory_saver", "enable_weights_cpu_backup")
        if not all(map(self.info.get, needed)):
            raise LowrollError(
                f"{self._http.url} cannot sleep. Start it as `lowroll plan --target sglang "
                "--colocate` shows."
            )
        self._http.post("/release_memory_occupation", {"tags": tags})

    def _resume_memory(self, tags: Sequence[str]) -> None:
        self._http.post("/resume_memory_occupation", {"tags": tags})
