"""Reading a trainer's model, however it is wrapped or sharded, as whole, named tensors."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, Unreachable
from lowroll.weights.lora import Lora, lora_of
from lowroll.weights.merge_error import RoundingLoss
from lowroll.weights.merging import MergedParameter, full_tensor, hf_name, merged_parameters

NamedTensors = Iterable[tuple[str, Tensor]]
Policy = nn.Module | NamedTensors | Mapping[str, Tensor] | Lora
"""A model in any of its usual wrappers, its state dict or the items of that; or adapters alone."""

# The sending rank tells the others one of these in place of a version.
_REFUSED, _UNANSWERED = -2, -1


@torch.no_grad()
def merge_adapters(name: str, parameter: MergedParameter, loss: RoundingLoss | None) -> Tensor:
    """Merge a parameter's adapters into it, and let `loss` sample the result."""
    if not parameter.adapters:
        return parameter.base
    base = full_tensor(parameter.base)
    tensor = parameter.onto(base)
    if loss:
        loss.add(name, base, tensor)
    return tensor


def _local_tensors(policy: Any, loss: RoundingLoss | None) -> Iterator[tuple[str, Tensor]]:
    """Yield a policy's tensors under transformers' names. They may still be sharded."""
    if lora_of(policy):
        raise LowrollError(
            "A LoRA policy holds only adapters, and this needs a whole model. Save them with "
            "save_pretrained, and merge them with `lowroll convert --adapter`."
        )
    if isinstance(policy, nn.Module):
        for name, parameter in merged_parameters(policy, keep_vars=False).items():
            yield name, merge_adapters(name, parameter, loss)
        return
    if isinstance(policy, str | Tensor) or not isinstance(policy, Iterable):
        raise LowrollError(
            f"Expected a model or (name, tensor) pairs, not {type(policy).__name__}."
        )
    for item in policy.items() if isinstance(policy, Mapping) else policy:
        if not isinstance(item, tuple | list) or len(item) != 2 or not isinstance(item[0], str):
            raise LowrollError(f"Expected (name, tensor) pairs, not {type(item).__name__}.")
        yield hf_name(item[0]), item[1]


def named_tensors(policy: Policy, loss: RoundingLoss | None = None) -> NamedTensors:
    """Yield whole tensors one at a time. They are gathered, so every rank must consume this."""
    return ((name, full_tensor(tensor)) for name, tensor in _local_tensors(policy, loss))


def send_once(
    policy: Policy, send: Callable[[NamedTensors], int], loss: RoundingLoss | None = None
) -> int:
    """Send a policy from one rank, and return the new version on all of them.

    Every rank that shares a sharded policy must call this, as all of them gather its tensors.
    """
    pairs = _local_tensors(policy, loss)
    first = list(itertools.islice(pairs, 1))
    tensors = ((name, full_tensor(tensor)) for name, tensor in itertools.chain(first, pairs))
    # Merging an adapter gathers its tensor, so a model's own parameters tell if it is sharded.
    ungathered = policy.parameters() if isinstance(policy, nn.Module) else (t for _, t in first)
    if (mesh := getattr(next(ungathered, None), "device_mesh", None)) is None:
        return send(tensors)
    version = torch.tensor(_REFUSED, device=mesh.device_type)
    try:
        if not any(mesh.get_coordinate()):
            version.fill_(send(tensors))
    except Unreachable:
        version.fill_(_UNANSWERED)
        raise
    finally:
        deque(tensors, maxlen=0)  # Finish gathering, or the other ranks would wait for ever.
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(version, torch.distributed.ReduceOp.MAX, group)
    if version < 0:
        error_type = Unreachable if version == _UNANSWERED else LowrollError
        raise error_type("The update failed. The first rank has the reason.")
    return int(version)
