"""From a trainer's model, however it is wrapped or sharded, to whole tensors under stock names."""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, Unreachable

Named = Iterable[tuple[str, Tensor]]
Policy = nn.Module | Named | Mapping[str, Tensor]

# What torch.compile, activation checkpointing, FSDP, DDP and PEFT add to a name.
_INNER = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\."
)
_REFUSED, _UNANSWERED = -2, -1  # in place of a version
_OUTER = re.compile(r"^(module\.|base_model\.model\.)+")


def _stock_name(name: str) -> str:
    return _OUTER.sub("", _INNER.sub("", name))


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this for a sharded tensor."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _pairs(policy: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(policy, nn.Module):
        for name, source in effective_tensors(policy, keep_vars=False).items():
            with torch.no_grad():
                tensor = source()
            yield name, tensor
        return
    if isinstance(policy, str | Tensor) or not isinstance(policy, Iterable):
        raise LowrollError(
            f"Expected a model or (name, tensor) pairs, not {type(policy).__name__}."
        )
    for item in policy.items() if isinstance(policy, Mapping) else policy:
        if not isinstance(item, tuple | list) or len(item) != 2 or not isinstance(item[0], str):
            raise LowrollError(f"Expected (name, tensor) pairs, not {type(item).__name__}.")
        yield _stock_name(item[0]), item[1]


def _gathered(pairs: Named) -> Named:
    return ((name, whole(tensor)) for name, tensor in pairs)


def named_tensors(policy: Policy) -> Named:
    """One at a time. Shards are gathered, so every rank must consume this."""
    return _gathered(_pairs(policy))


@dataclass(eq=False)
class Effective:
    """A tensor of a model, and the LoRA layers, each with an adapter's name, that add to it."""

    base: Tensor
    adapters: list[tuple[Any, str]]

    def __call__(self) -> Tensor:
        """With each product added in fp32. The model is left as it is."""
        tensor = self.base
        for module, adapter in self.adapters:
            tensor = whole(tensor).float() + whole(module.get_delta_weight(adapter)).float()
        return tensor

    @property
    def scales(self) -> list[tuple[str, float]]:
        return [(adapter, module.scaling[adapter]) for module, adapter in self.adapters]


def effective_tensors(model: nn.Module, keep_vars: bool = True) -> dict[str, Effective]:
    """The state dict, under stock names."""
    state = model.state_dict(keep_vars=keep_vars)
    tensors = {_stock_name(name): tensor for name, tensor in state.items()}
    adapters: dict[str, list[tuple[Any, str]]] = {}
    module: Any
    for name, module in model.named_modules():
        prefix = _stock_name(f"{name}.")
        if hasattr(module, "lora_A"):
            weight = prefix + getattr(module, "parameter_name", "weight")
            adapters.setdefault(weight, []).extend((module, a) for a in _unmerged(module, weight))
            _drop(tensors, f"{prefix}lora_")
        elif hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
            own = [a for a in module.active_adapters if a in module.modules_to_save]
            used = (
                f"modules_to_save.{own[0]}"
                if own and not module.disable_adapters
                else "original_module"
            )
            for key, tensor in _drop(tensors, prefix).items():
                if key.startswith(f"{used}."):
                    tensors[prefix + key.removeprefix(f"{used}.")] = tensor
    return {name: Effective(tensor, adapters.get(name, [])) for name, tensor in tensors.items()}


def _drop(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name) for name in names}


def _unmerged(layer: Any, weight: str) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    active = [adapter for adapter in layer.active_adapters if adapter in layer.r]
    if any(adapter in layer.lora_variant or layer.lora_bias[adapter] for adapter in active):
        raise LowrollError(
            f"The adapter of {weight} is a variant of LoRA, such as DoRA, or has a bias. Call "
            "merge_adapter() before the sync, and unmerge_adapter() after it."
        )
    return active


def send_once(policy: Policy, send: Callable[[Named], int]) -> int:
    """Of the ranks that share a sharded policy, all gather, one sends, and all learn the result."""
    pairs = _pairs(policy)
    first = list(itertools.islice(pairs, 1))
    tensors = _gathered(itertools.chain(first, pairs))
    if (mesh := getattr(first[0][1], "device_mesh", None) if first else None) is None:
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
