"""Finding experts by their shape, and routers by data flow. No name is ever consulted.

Each MoE block runs on the meta device while a dispatch mode follows every value back to the
parameters that it came from. Those that reach the choice of experts are the router.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers import GradientCheckpointingLayer

from lowroll.errors import LowrollError

_aten = torch.ops.aten
_CHOICES = (_aten.topk, _aten.sort, _aten.argmax, _aten.max)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)


@dataclass(frozen=True)
class MoeBlock:
    """A module that routes, with the full names of its router's tensors and its expert stacks."""

    name: str
    router: tuple[str, ...]
    stacks: tuple[str, ...]


class _ExpertsReachedError(Exception):
    """The choice has been made, so there is no need to go on."""


class _DataFlow(TorchDispatchMode):
    def __init__(self, tensors: dict[str, Tensor], stacks: set[str]) -> None:
        super().__init__()
        self.stacks = stacks
        self.chosen_by: set[str] = set()
        self.sources = WeakIdKeyDictionary({tensor: {name} for name, tensor in tensors.items()})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sources = set().union(*(self.sources.get(tensor, ()) for tensor in inputs))
        if sources & self.stacks:
            raise _ExpertsReachedError
        if op.overloadpacket in _CHOICES:
            self.chosen_by |= sources
        result = op(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.sources[leaf] = sources
        return result


def _trace(module: nn.Module, stacks: set[str], width: int) -> set[str]:
    """The module's tensors that reach a choice, by their names within it."""
    tensors = module.state_dict(keep_vars=True)
    dtype = next((t.dtype for t in tensors.values() if t.is_floating_point()), torch.float32)
    for shape in ((1, 2, width), (2, width)):
        flow = _DataFlow(tensors, stacks)
        # What follows the choice often needs real values, and cannot run on the meta device.
        # Whatever stops the run too early leaves nothing chosen, which the caller refuses.
        with suppress(Exception), torch.no_grad(), torch.device("meta"), flow:
            module(torch.empty(shape, dtype=dtype))
        if flow.chosen_by:
            return flow.chosen_by
    return set()


def _router_in(block: nn.Module, stacks: set[str], width: int) -> set[str]:
    # A whole layer would pass its attention through the router too, so its children run alone.
    if not isinstance(block, GradientCheckpointingLayer) and (
        found := _trace(block, stacks, width)
    ):
        return found
    return {
        f"{name}.{tensor}"
        for name, child in block.named_children()
        if not any(stack.startswith(f"{name}.") for stack in stacks)
        for tensor in _trace(child, set(), width)
    }


def _is_stack(module: nn.Module, tensor: Tensor) -> bool:
    return tensor.ndim == 3 and min(tensor.shape[1:]) > 1 and not isinstance(module, CONVOLUTIONS)


def _expert_tensors(module: nn.Module) -> list[str]:
    """A module's own 3-D stacks, or the matrices of the experts that it lists one by one."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        experts = list(module.children())
        if len(experts) > 1 and all(_is_mlp(expert) for expert in experts):
            return [name for name, tensor in module.named_parameters() if tensor.ndim == 2]
    return [n for n, tensor in module.named_parameters(recurse=False) if _is_stack(module, tensor)]


def _is_mlp(module: nn.Module) -> bool:
    weighted = [child for child in module.children() if list(child.parameters())]
    return len(weighted) in (2, 3) and all(isinstance(child, nn.Linear) for child in weighted)


def find_moe_blocks(model: nn.Module, within: str, width: int) -> list[MoeBlock]:
    """Every MoE block among the modules whose names begin with `within`."""
    stacks: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if name.startswith(within):
            for tensor in _expert_tensors(module):
                block, _, owner = name.rpartition(".")
                stacks.setdefault(block, []).append(f"{owner}.{tensor}")

    blocks = []
    traced: dict[object, set[str]] = {}
    for name, own in stacks.items():
        module = model.get_submodule(name)
        kind = (type(module), *((key, t.shape) for key, t in module.state_dict().items()))
        if kind not in traced:
            traced[kind] = _router_in(module, set(own), width)
        if not traced[kind]:
            raise LowrollError(
                f"Unsupported architecture: {name}.{own[0]} looks like expert weights, but no "
                f"router was found in {type(module).__name__}, so no plan for it would be safe."
            )
        router = tuple(f"{name}.{tensor}" for tensor in sorted(traced[kind]))
        blocks.append(MoeBlock(name, router, tuple(f"{name}.{stack}" for stack in own)))
    return blocks
