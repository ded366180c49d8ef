"""Finding experts by their shape, and routers by data flow. No name is ever consulted.

Each MoE block runs on the meta device while every value is followed back to the tensors that it
came from. Those that reach the choice of experts are the router.
"""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from lowroll.errors import LowrollError, short_message
from lowroll.planning.flow import INPUT, PRODUCTS, DataFlow, aten
from lowroll.planning.layouts import ExpertLayout, declares_experts, expert_layouts
from lowroll.planning.plans import Role

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_CHOICES = (aten.topk, aten.sort, aten.argmax, aten.max)


@dataclass(frozen=True)
class TracedBlock:
    """A module that routes. Its router's tensors and its stacks go by their names within it."""

    name: str
    router: dict[str, Role]
    stacks: dict[str, ExpertLayout]


class _ExpertsReachedError(Exception):
    """The choice has been made, so there is no need to go on."""


class _Choices(DataFlow):
    """Collects a module's tensors that reach a choice, and how each is used on the way."""

    def __init__(self, module: nn.Module, stacks: Collection[str], choices: Any) -> None:
        self._tensors = module.state_dict(keep_vars=True)
        super().__init__(self._tensors)
        self._stacks, self._choices = set(stacks), choices
        self._tables = {name for name, t in self._tensors.items() if not t.is_floating_point()}
        self._roles: dict[str, Role] = {}
        self.router: dict[str, Role] = {}

    def before(self, op: Any, args: Any) -> None:
        sources = self.sources(args) - {INPUT}
        if sources & self._stacks:
            raise _ExpertsReachedError
        if op in PRODUCTS:
            matrices = [name for name in self._constants(args[-2:]) if self._tensors[name].ndim > 1]
            self._roles |= dict.fromkeys(self._constants(args[:-2]), Role.ROUTER_BIAS)
            self._roles |= dict.fromkeys(matrices, Role.ROUTER)
        elif op in (aten.add, aten.add_) and INPUT in self.sources(args):
            self._roles |= dict.fromkeys(self._constants(args), Role.ROUTER_BIAS)
        # A hash router looks its experts up in a table of integers, then gathers their scores.
        elif op in self._choices or (op is aten.gather and sources & self._tables):
            self.router |= {name: self._roles.get(name, Role.ROUTER_PART) for name in sources}

    def _constants(self, args: Any) -> list[str]:
        """The sources of the arguments that do not depend on the input."""
        return [name for found in map(self.sources, args) if INPUT not in found for name in found]


def _trace(
    module: nn.Module, width: int, stacks: Collection[str] = (), choices: Any = _CHOICES
) -> tuple[dict[str, Role], Exception | None]:
    """The module's router; or if none is found, what stopped the first run."""
    calls: list[tuple[Any, Any]] = [((1, 2, width), ()), ((2, width), ())]
    if stacks:  # A block with a hash router takes the token ids too.
        calls.append(((1, 2, width), (torch.empty(1, 2, dtype=torch.long, device="meta"),)))
    errors = []
    for shape, more in calls:
        flow = _Choices(module, stacks, choices)
        errors.append(flow.run(module, shape, *more))
        if Role.ROUTER in flow.router.values():
            return flow.router, None
    return {}, errors[0]


def _router_in(name: str, block: nn.Module, stacks: list[str], width: int) -> dict[str, Role]:
    router: dict[str, Role] = {}
    error = None
    # A whole layer would pass its attention through the router too, so its children run alone.
    if not isinstance(block, GradientCheckpointingLayer):
        router, error = _trace(block, width, stacks)
    router = router or {
        f"{key}.{tensor}": role
        for key, child in block.named_children()
        if not any(stack.startswith(f"{key}.") for stack in stacks)
        for tensor, role in _trace(child, width)[0].items()
    }
    if not router:
        cause = ""
        if error and not isinstance(error, _ExpertsReachedError):
            cause = f" Check the configuration: the block stopped at {short_message(error)}"
        raise LowrollError(
            f"Unsupported architecture: {name}.{stacks[0]} looks like expert weights, but no "
            f"router was found in {type(block).__name__}, so no plan for it would be safe.{cause}"
        )
    return router


def _expert_sets(block: nn.Module) -> list[list[str]]:
    """The 3-D weights of a module's children, grouped by the set of experts that they make up."""
    declared, others = [], []
    for key, child in block.named_children():
        own = {f"{key}.{n}": p for n, p in child.named_parameters(recurse=False) if p.ndim == 3}
        if declares_experts(child) and own:
            declared.append(list(own))
        elif not isinstance(child, CONVOLUTIONS):
            others += [name for name, tensor in own.items() if min(tensor.shape[1:]) > 1]
    # Experts project up and then down, so a lone 3-D tensor is something else.
    return [*declared, others] if len(others) > 1 else declared


def _kind(module: nn.Module) -> Hashable:
    """Modules of one kind are traced once."""
    return type(module), *((name, t.shape) for name, t in module.state_dict(keep_vars=True).items())


def find_moe_blocks(decoder: nn.Module, prefix: str, width: int) -> list[TracedBlock]:
    """Every MoE block of a decoder, whose own name is `prefix` and whose hidden size is `width`."""
    blocks = []
    known: dict[Hashable, TracedBlock] = {}
    for name, module in decoder.named_modules(prefix=prefix):
        if not (sets := _expert_sets(module)):
            continue
        if (kind := _kind(module)) not in known:
            router = _router_in(name, module, [stack for each in sets for stack in each], width)
            layouts = {k: v for each in sets for k, v in expert_layouts(module, each).items()}
            known[kind] = TracedBlock(name, router, layouts)
        blocks.append(replace(known[kind], name=name))
    _refuse_other_experts(decoder, prefix, width, {block.name for block in blocks})
    return blocks


def _sublayers(decoder: nn.Module, prefix: str) -> Iterator[tuple[str, str, nn.Module]]:
    """Each layer's children: the layer's name, the child's name and the child."""
    for name, layer in decoder.named_modules(prefix=prefix):
        if isinstance(layer, GradientCheckpointingLayer):
            yield from ((name, f"{name}.{key}", child) for key, child in layer.named_children())


def _refuse_other_experts(decoder: nn.Module, prefix: str, width: int, blocks: set[str]) -> None:
    """A module that takes a top-k, yet has no stacks, holds experts that would be skipped."""
    seen = set()
    for layer, name, module in _sublayers(decoder, prefix):
        if layer in blocks or name in blocks or (kind := _kind(module)) in seen:
            continue
        seen.add(kind)
        # What has a convolution mixes along the sequence, and is slow to trace.
        if any(isinstance(inner, CONVOLUTIONS) for inner in module.modules()):
            continue
        router, _ = _trace(module, width, choices=(aten.topk,))
        if router and not any(block.startswith(f"{name}.") for block in blocks):
            raise LowrollError(
                f"Unsupported architecture: {name}.{min(router)} is a router, but the experts of "
                f"{type(module).__name__} are not stacks of matrices, so they would be skipped."
            )
