"""The plugin that vLLM loads. It changes no behaviour until an option names `lowroll`."""

import warnings
from contextlib import suppress
from typing import Any


def register() -> None:
    """Register the weight-transfer backend, and on a CPU the kernels. A second call is harmless."""
    from lowroll.utils.devices import settle_cpu_math

    settle_cpu_math()  # or, now and then, vLLM on a CPU starts with a wrong rotary table
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.platforms import current_platform

        try:
            WeightTransferEngineFactory.register_engine(
                "lowroll", f"{__name__}.updates", "PluginEngine"
            )
        except ValueError:  # it is registered already
            return
        if current_platform.is_cpu():
            from lowroll.integrations.vllm import kernels  # which registers them
    except ImportError as error:
        warnings.warn(f"lowroll's plugin does not fit this vLLM: {error}", stacklevel=1)


class Worker:
    """The class for --worker-extension-cls, through which a sender questions each worker.

    vLLM's own update routes return nothing, while /collective_rpc returns what these methods do.
    """

    def _lowroll_engine(self: Any) -> Any:
        self.weight_transfer_engine.configure(self.model_config)
        return self.weight_transfer_engine

    def lowroll_health(self) -> dict[str, Any]:
        return self._lowroll_engine().health()

    def lowroll_reset(self: Any) -> None:
        """End an update that broke off, whether or not this worker is still in it."""
        self._lowroll_engine().abandon()
        with suppress(RuntimeError):  # which says that no update is open
            self.finish_weight_update()

    def lowroll_state(self) -> dict[str, Any]:
        return self._lowroll_engine().state()

    def lowroll_plan(self) -> dict[str, Any]:
        return self._lowroll_engine().plan_document()
