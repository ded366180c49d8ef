"""The plugin that vLLM loads. It changes no behaviour until an option names `lowroll`."""

import warnings
from typing import Any


def register() -> None:
    """vLLM may call this more than once in a process."""
    from lowroll.utils.devices import settle_cpu_math

    settle_cpu_math()  # or, now and then, vLLM on a CPU starts with a wrong rotary table
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.platforms import current_platform

        try:
            WeightTransferEngineFactory.register_engine("lowroll", f"{__name__}.updates", "Updates")
        except ValueError:
            return
        if current_platform.is_cpu():
            from lowroll.integrations.vllm import kernels
    except ImportError as error:
        warnings.warn(f"lowroll's plugin does not fit this vLLM: {error}", stacklevel=1)


class Worker:
    """For --worker-extension-cls. vLLM's own update routes cannot answer a sender; these do."""

    weight_transfer_engine: Any

    def lowroll_state(self) -> dict[str, Any]:
        return self.weight_transfer_engine.state()

    def lowroll_plan(self) -> dict[str, Any]:
        return self.weight_transfer_engine.plan_document()
