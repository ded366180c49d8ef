"""The trainer's processes, and sharding a policy among them. One rank alone does no collectives."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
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

_TIMEOUT = timedelta(hours=6)  # the other ranks wait in a collective while rank 0 samples


@dataclass(frozen=True)
class Ranks:
    """A process's rank among the trainer's processes, and the collectives between them."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """True on rank 0, which writes the run's files and talks to remote engines."""
        return self.rank == 0

    def local_range(self, total: int) -> range:
        """Divide `total` items evenly among the ranks, and return the indices of this rank's."""
        return split_evenly(total, self.world_size)[self.rank]

    def all_gather(self, values: Sequence[Value]) -> list[Value]:
        """Concatenate every rank's values in the order of the ranks. All must call this."""
        if self.world_size == 1:
            return list(values)
        by_rank: list[Any] = [None] * self.world_size
        distributed.all_gather_object(by_rank, list(values))
        return [value for rank_values in by_rank for value in rank_values]

    def barrier(self) -> None:
        """Block until every rank has got here."""
        self.all_gather([])

    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Average the gradients of parameters that every rank holds whole. All must call this."""
        for parameter in parameters:
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = own.contiguous().div_(self.world_size)
            distributed.all_reduce(parameter.grad)

    def first_row(self, parameter: Tensor) -> int:
        """Compute the row at which this rank's FSDP shard of a parameter begins."""
        if self.is_rank_zero:  # a lone rank's parameter may be a scalar, which has no rows
            return 0
        return min(len(parameter), self.rank * math.ceil(len(parameter) / self.world_size))

    def shard(self, policy: nn.Module, device: torch.device, compute_dtype: torch.dtype) -> None:
        """Shard a policy with FSDP2, which moves each layer to the device as it splits it."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(device.type, (self.world_size,))
        units = [(unit, torch.float32) for unit in _fp32_modules(unwrap_model(policy))]
        units += [(unit, compute_dtype) for unit in (*trainer_model.decoder_layers(policy), policy)]
        for unit, dtype in units:
            mp_policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            fully_shard(unit, mesh=mesh, mp_policy=mp_policy, reshard_after_forward=True)


def _fp32_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Find the modules that stay fp32 in a BF16 model, such as DeepSeek's routers.

    FSDP takes one dtype in each unit, so each of them must be a unit of its own.
    """
    for name, module in model.named_modules():
        dtypes = {parameter.dtype for parameter in module.parameters(recurse=False)}
        if dtypes - {model.dtype} and ".lora_" not in name:
            if len({parameter.dtype for parameter in module.parameters()}) > 1:
                raise LowrollError(
                    f"{name} mixes types, which FSDP cannot shard. Set optimizer.dtype = 'float32'."
                )
            yield module


@contextmanager
def init_distributed(device: str) -> Iterator[Ranks]:
    """Join the process group that torchrun's variables describe, if there is one."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        yield Ranks()
        return
    backend = "gloo"
    if device_type(device) == "cuda":
        if device != "cuda":
            raise LowrollError(f"Each rank takes a GPU of its own, so give cuda, not {device}.")
        torch.cuda.set_device(resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
        backend = "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, timeout=_TIMEOUT)
    yield Ranks(distributed.get_rank(), distributed.get_world_size())
    leave_process_group()


def leave_process_group() -> None:
    """Destroy the process group, so that the process may exit at once.

    A device mesh keeps Gloo's threads alive after that, and they need the GIL to free the last
    collective's tensors. One that still waits for it when Python exits aborts the process
    (pytorch#179291). They cannot be joined, so they are given time.
    """
    distributed.destroy_process_group()
    time.sleep(0.25)
