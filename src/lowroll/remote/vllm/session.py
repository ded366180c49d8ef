"""vLLM's routes for one update, as its own backends answer them, and as lowroll's plugin does."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lowroll.compat.releases import VllmRelease
from lowroll.errors import LowrollError
from lowroll.remote.http import HttpClient


@dataclass
class UpdateSession:
    """The routes of a server that runs vLLM's own `nccl` or `ipc` backend."""

    http: HttpClient
    release: VllmRelease

    def init_backend(self, backend: str, init_info: dict[str, Any]) -> None:
        """Have each worker set up its end of a transport."""
        self.http.post("/init_weight_transfer_engine", {"init_info": init_info})

    def start(self, after_failure: bool = False) -> None:
        """Open an update.

        After a failure, workers may still be in the last one, and layers may hold parts of it. Only
        the end of an update drops those, so an empty one is run first.
        """
        try:
            self._start()
        except LowrollError:
            with suppress(LowrollError):  # A message that a worker cannot read ends its update.
                self._post_message({"abandon": True})
            self._start()
            after_failure = True
        if after_failure:
            self.finish()
            self._start()

    def load_bucket(self, update_info: dict[str, Any]) -> None:
        """Have each worker receive the tensors that `update_info` describes, and load them."""
        self._post_message(update_info)

    def finish(self) -> None:
        """Close the update, at which the workers repack whatever is left."""
        self.http.post("/finish_weight_update", {})

    def _start(self) -> None:
        self.http.post("/start_weight_update", {})

    def _post_message(self, update_info: dict[str, Any]) -> None:
        self.http.post("/update_weights", {"update_info": update_info})


class PluginSession(UpdateSession):
    """The routes of a server that runs lowroll's plugin, which can wrap vLLM's own backends.

    Its workers keep a failure to themselves until they are asked, so each step asks.
    """

    def init_backend(self, backend: str, init_info: dict[str, Any]) -> None:
        self.call("lowroll_reset")
        super().init_backend(backend, {"backend": backend, "init_info": init_info})
        self._check_workers()

    def start(self, after_failure: bool = False) -> None:
        self.call("lowroll_reset")
        self._start()

    def load_bucket(self, update_info: dict[str, Any]) -> None:
        self.post(bucket=update_info)

    def finish(self) -> None:
        self.post(load=True)
        self.close()

    def close(self) -> None:
        """Close the update, and leave the model as it is."""
        super().finish()

    def post(self, **message: object) -> None:
        """Send the workers one of the plugin's messages."""
        self._post_message(message)
        self._check_workers()

    def call(self, method: str) -> list[Any]:
        """Call a method of the plugin's `Worker`. Only the first replica's answers come back."""
        return self.http.post("/collective_rpc", {"method": method})["results"]

    def _start(self) -> None:
        # Otherwise the oldest vLLM would take the model apart before the plugin has any say.
        body = {"is_checkpoint_format": False} if self.release.worker_reloads else {}
        self.http.post("/start_weight_update", body)

    def _check_workers(self) -> None:
        for rank, worker in enumerate(self.call("lowroll_health")):
            if error := worker["error"]:
                raise LowrollError(f"Rank {rank} of {self.http.url} failed: {error}")
