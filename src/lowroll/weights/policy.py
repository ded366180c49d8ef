"""From a trainer's model, however it is wrapped or sharded, to whole tensors under stock names."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, Unreachable
from lowroll.weights.merge_error import RoundingLoss
from lowroll.weights.merging import MergedParameter, full_tensor, hf_name, merged_parameters

Named = Iterable[tuple[str, Tensor]]
Policy = nn.Module | Named | Mapping[str, Tensor]

_REFUSED, _UNANSWERED = -2, -1  # in place of a version


@torch.no_grad()
def merged(name: str, source: MergedParameter, loss: RoundingLoss | None) -> Tensor:
    """Give a tensor with its adapters merged, and show that to `loss`."""
    if not source.adapters:
        return source.base
    tensor = source.onto(base := full_tensor(source.base))
    if loss:
        loss.add(name, base, tensor)
    return tensor


def _pairs(policy: Any, loss: RoundingLoss | None) -> Iterator[tuple[str, Tensor]]:
    if isinstance(policy, nn.Module):
        for name, source in merged_parameters(policy, keep_vars=False).items():
            yield name, merged(name, source, loss)
        return
    if isinstance(policy, str | Tensor) or not isinstance(policy, Iterable):
        raise LowrollError(
            f"Expected a model or (name, tensor) pairs, not {type(policy).__name__}."
        )
    for item in policy.items() if isinstance(policy, Mapping) else policy:
        if not isinstance(item, tuple | list) or len(item) != 2 or not isinstance(item[0], str):
            raise LowrollError(f"Expected (name, tensor) pairs, not {type(item).__name__}.")
        yield hf_name(item[0]), item[1]


def _gathered(pairs: Named) -> Named:
    return ((name, full_tensor(tensor)) for name, tensor in pairs)


def named_tensors(policy: Policy, loss: RoundingLoss | None = None) -> Named:
    """Give the tensors one at a time. Shards are gathered, so every rank must consume this."""
    return _gathered(_pairs(policy, loss))


def send_once(
    policy: Policy, send: Callable[[Named], int], loss: RoundingLoss | None = None
) -> int:
    """Of the ranks that share a sharded policy, all gather, one sends, and all learn the result."""
    pairs = _pairs(policy, loss)
    first = list(itertools.islice(pairs, 1))
    tensors = _gathered(itertools.chain(first, pairs))
    # Merging an adapter gathers its tensor, so a model's own parameters tell if it is sharded.
    own = policy.parameters() if isinstance(policy, nn.Module) else (t for _, t in first)
    if (mesh := getattr(next(own, None), "device_mesh", None)) is None:
        return send(tensors)
    version = torch.tensor(_REFUSED, device=mesh.device_type)
    try:
        if not any(mesh.get_coordinate()):
            version.fill_(send(tensors))
    except Unreachable:
        version.fill_(_UNANSWERED)
        raise
    finally:
        deque(tensors, maxlen=0)  # the other ranks would wait for this one for ever
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(version, torch.distributed.ReduceOp.MAX, group)
    if version < 0:
        kind = Unreachable if version == _UNANSWERED else LowrollError
        raise kind("The update failed. The first rank has the reason.")
    return int(version)
