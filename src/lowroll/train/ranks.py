"""The processes that share a policy. With only one, nothing here does any work."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from lowroll.errors import LowrollError
from lowroll.planning import unwrap_model
from lowroll.policy import trainer_model
from lowroll.utils.batching import split_evenly
from lowroll.utils.devices import device_type, resolve_device

Value = TypeVar("Value")

_PATIENCE = timedelta(hours=6)  # the others wait while the first samples


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, count: int) -> range:
        return split_evenly(count, self.count)[self.index]

    def gather(self, own: Sequence[Value]) -> list[Value]:
        """Every rank's values, in the order of the ranks. All must call this together."""
        if self.count == 1:
            return list(own)
        every: list[Any] = [None] * self.count
        distributed.all_gather_object(every, list(own))
        return [value for values in every for value in values]

    def wait(self) -> None:
        self.gather([])

    def first_row(self, parameter: Tensor) -> int:
        """Where this rank's shard begins."""
        return (
            min(len(parameter), self.index * -(-len(parameter) // self.count)) if self.index else 0
        )

    def shard(self, policy: nn.Module, device: torch.device, compute: torch.dtype) -> None:
        """With FSDP2, which moves each layer to the device as it splits it."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (self.count,))
        units = [(unit, torch.float32) for unit in _held_in_fp32(unwrap_model(policy))]
        units += [(unit, compute) for unit in (*trainer_model.layers_of(policy), policy)]
        for unit, dtype in units:
            types = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            fully_shard(unit, mesh=mesh, mp_policy=types, reshard_after_forward=True)


def _held_in_fp32(model: Any) -> Iterator[nn.Module]:
    """Such as DeepSeek's routers, in a BF16 model. FSDP takes one type in each unit."""
    for name, module in model.named_modules():
        own = {parameter.dtype for parameter in module.parameters(recurse=False)}
        if own - {model.dtype} and ".lora_" not in name:
            if len({parameter.dtype for parameter in module.parameters()}) > 1:
                raise LowrollError(
                    f"{name} mixes types, which FSDP cannot shard. Set optimizer.dtype = 'float32'."
                )
            yield module


def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """As torchrun's variables describe them."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        yield Ranks()
        return
    backend = "gloo"
    if device_type(device) == "cuda":
        if device != "cuda":
            raise LowrollError(f"Each rank takes a GPU of its own, so give cuda, not {device}.")
        torch.cuda.set_device(resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
        backend = "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, timeout=_PATIENCE)
    yield Ranks(distributed.get_rank(), distributed.get_world_size())
    distributed.destroy_process_group()
