"""Exact mode on parameters that FSDP2 has sharded, which are DTensors.

The forward pass reads only packed weights, which every rank holds whole. So it gathers nothing, and
FSDP's hooks on the layers never run. A stand-in takes each parameter's place in the graph, and
reduces its gradient as soon as that is complete. Autograd runs the stand-ins in the reverse of the
order in which the layers asked for them, which is the same on every rank whatever its batch.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable

from lowroll.utils.isolation import isolated
from lowroll.weights.merging import MergedParameter


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


@dataclass(frozen=True)
class Peers:
    """The ranks that share some tensors. All of them must call each method, in the same order.

    Attributes:
        meshes: the tensors' device meshes. Whole tensors have none, and need no collective.
    """

    meshes: tuple[Any, ...]

    @classmethod
    def of(cls, tensors: Iterable[Any]) -> Self:
        return cls(tuple(dict.fromkeys(x.device_mesh for x in tensors if is_sharded(x))))

    def gather(self, numbers: list[int]) -> list[int]:
        """Concatenate as many 64-bit integers from every rank. All get the same list."""
        for mesh in self.meshes:
            for group in mesh.get_all_groups():
                own = torch.tensor(numbers, device=mesh.device_type)
                everyone = [torch.empty_like(own) for _ in range(group.size())]
                distributed.all_gather(everyone, own, group)
                numbers = torch.cat(everyone).tolist()
        return numbers

    def all(self, condition: bool) -> bool:
        """Say whether a condition holds on every rank."""
        return all(self.gather([int(condition)]))


def tensors_of(source: MergedParameter) -> list[Tensor]:
    """List what a merged parameter is made from.

    FSDP gathers the root unit for the backward pass, and `state_dict` has it reshard that.
    """
    states = (layer.state_dict(keep_vars=True) for layer, _ in source.adapters)
    return list(dict.fromkeys([source.base, *(x for state in states for x in state.values())]))


def stand_in(source: MergedParameter, values: Tensor | None = None) -> Tensor:
    """Make a whole tensor whose gradient goes to a sharded parameter and its adapters.

    It holds the merged `values`, if they are given. Otherwise it has only a shape and a type.
    """
    return _StandIn.apply(source, values, *tensors_of(source))


class _StandIn(torch.autograd.Function):
    """A merged parameter in the graph. Its inputs' gradients are averaged over the ranks."""

    @staticmethod
    def forward(ctx: Any, source: MergedParameter, values: Tensor | None, *_: Tensor) -> Tensor:
        ctx.source = source
        if values is not None:
            return values.clone()  # a sync may overwrite them
        base = source.base
        dtype = torch.float32 if source.adapters else base.dtype
        return torch.zeros((), dtype=dtype, device=base.device).expand(base.shape)

    @staticmethod
    @once_differentiable
    @isolated()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        source: MergedParameter = ctx.source
        if not source.adapters:
            return None, None, _averaged(dy, source.base)
        tensors = zip(tensors_of(source), ctx.needs_input_grad[2:], strict=True)
        inputs = [tensor if needs_grad else None for tensor, needs_grad in tensors]
        found = _through_adapters(source, [x for x in inputs if x is not None], dy)
        return None, None, *(None if x is None else found.get(x) for x in inputs)


def _averaged(gradient: Tensor, parameter: Any) -> Tensor:
    """Average a whole gradient over the ranks, in fp32, and keep this rank's shard of it."""
    from torch.distributed.tensor import DTensor, Partial

    mesh = parameter.device_mesh
    share = gradient.to(torch.float32, copy=True).div_(mesh.size())
    partial = DTensor.from_local(share, mesh, [Partial()] * mesh.ndim)
    return partial.redistribute(mesh, parameter.placements).to(parameter.dtype)


def _through_adapters(
    source: MergedParameter, inputs: list[Any], dy: Tensor
) -> dict[Tensor, Tensor]:
    """Merge again, and return the gradients of the inputs that the result depends on.

    Gathering a tensor sums its gradient over the ranks, so of LoRA only the factors' travel.
    """
    with torch.enable_grad():
        merged = source()
        if not merged.requires_grad:
            return {}
        gradients = torch.autograd.grad(merged, inputs, dy, allow_unused=True)
    return {
        x: gradient / x.device_mesh.size() if is_sharded(x) else gradient
        for x, gradient in zip(inputs, gradients, strict=True)
        if gradient is not None
    }
