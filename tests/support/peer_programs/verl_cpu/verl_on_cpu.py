"""What verl lacks on a machine without GPUs, added through its registries.

That is a platform, a checkpoint engine that needs no NCCL, and vLLM's kernels for NVFP4. Nothing
here knows of lowroll.
"""

import asyncio
import importlib
import os
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import psutil
import torch
import wrapt
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


class HostModule:
    """A stand-in for `torch.cuda`, whose counters are all 0 and whose actions do nothing."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *arguments, **options: 0

    def is_available(self):
        return True

    def get_device_name(self, index=None):
        return "CPU"

    def mem_get_info(self, index=None):
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def set_device(self, index):
        """Form a worker's group now, as verl would ask for gloo twice over."""
        if "MASTER_ADDR" in os.environ and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")


_ANSWERS = {
    "is_available": True,
    "current_device": "cpu",
    "device_count": 1,
    "get_device_capability": (None, None),
    "communication_backend_name": "gloo",
    "visible_devices_envvar": "CUDA_VISIBLE_DEVICES",
    "ray_resource_name": "GPU",  # verl counts no other kind, so the tests declare logical ones
    "ray_noset_envvars": ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"],
    "is_ipc_supported": False,
    "nvtx_range": nullcontext(),
}
_members = {
    name: lambda self, *arguments, _answer=_ANSWERS.get(name), **options: _answer  # noqa: B008
    for name in PlatformBase.__abstractmethods__
}
_members |= {"device_name": "cpu", "vendor_name": "cpu", "device_module": HostModule()}
_members |= {"set_device": HostModule.set_device, "manual_seed": staticmethod(torch.manual_seed)}
PlatformRegistry.register(platform="cpu")(type("CpuPlatform", (PlatformBase,), _members))
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("marlin_on_cpu"),
    "vllm.model_executor.layers.quantization.modelopt",
)

from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry  # noqa: E402


@CheckpointEngineRegistry.register("files")
class FileEngine(CheckpointEngine):
    """A checkpoint engine whose first rank saves each update in the working directory."""

    def __init__(self, bucket_size, is_master=False):
        self.is_master = is_master

    def prepare(self):
        return {}

    @classmethod
    def build_topology(cls, *arguments):
        return {}, {}

    def init_process_group(self):
        pass

    def finalize(self):
        pass

    async def send_weights(self, weights, global_steps=None):
        if not self.is_master:
            deque(weights, maxlen=0)
            return
        torch.save({name: tensor.clone() for name, tensor in weights}, "update.part")
        Path("update.part").rename(f"update-{global_steps}.pt")

    async def receive_weights(self, global_steps=None):
        while not (path := Path(f"update-{global_steps}.pt")).exists():
            await asyncio.sleep(0.05)
        for pair in torch.load(path, weights_only=True).items():
            yield pair
