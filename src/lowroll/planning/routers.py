"""Finding MoE blocks: their experts by shape, and their routers by data flow, never by name.

Each kind of block runs on the meta device while every value is followed back to the tensors that it
came from. The tensors that reach the choice of experts are the router.
"""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from lowroll.errors import LowrollError, short_message
from lowroll.planning.data_flow import INPUT, MATMULS, DataFlow, aten
from lowroll.planning.expert_layouts import MatrixLayout, declares_layout, expert_layouts
from lowroll.planning.plans import Role

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_SELECTION_OPS = (aten.topk, aten.sort, aten.argmax, aten.max)


@dataclass(frozen=True)
class TracedBlock:
    """The tensors of an MoE block's router and experts, by their names within the block."""

    router: dict[str, Role]
    stacks: dict[str, MatrixLayout]


class _ExpertsReachedError(Exception):
    """A signal that ends a trace, as the experts have been chosen."""


class _RouterTracer(DataFlow):
    """A tracer that collects in `router` the tensors that reach a selection, with their roles."""

    def __init__(self, module: nn.Module, stacks: Collection[str], selection_ops: Any) -> None:
        self._tensors = module.state_dict(keep_vars=True)
        super().__init__(self._tensors)
        self._stacks = set(stacks)
        self._selection_ops = selection_ops
        self._id_tables = {name for name, t in self._tensors.items() if not t.is_floating_point()}
        self._roles: dict[str, Role] = {}
        self.router: dict[str, Role] = {}

    def before(self, op: Any, args: Any) -> None:
        sources = self.sources(args) - {INPUT}
        if sources & self._stacks:
            raise _ExpertsReachedError
        if op in MATMULS:
            matrices = [name for name in self._constants(args[-2:]) if self._tensors[name].ndim > 1]
            self._roles |= dict.fromkeys(self._constants(args[:-2]), Role.ROUTER_BIAS)
            self._roles |= dict.fromkeys(matrices, Role.ROUTER)
        elif op in (aten.add, aten.add_) and INPUT in self.sources(args):
            self._roles |= dict.fromkeys(self._constants(args), Role.ROUTER_BIAS)
        # A hash router looks its experts up in a table of integers, then gathers their scores.
        elif op in self._selection_ops or (op is aten.gather and sources & self._id_tables):
            self.router |= {name: self._roles.get(name, Role.ROUTER_PART) for name in sources}

    def _constants(self, args: Any) -> list[str]:
        """Name the sources of the arguments that do not depend on the input."""
        return [name for found in map(self.sources, args) if INPUT not in found for name in found]


def find_moe_blocks(decoder: nn.Module, prefix: str, hidden: int) -> dict[str, TracedBlock]:
    """Find every MoE block of a decoder, whose name is `prefix` and whose width is `hidden`."""
    blocks = {}
    by_signature: dict[Hashable, TracedBlock] = {}
    for name, module in decoder.named_modules(prefix=prefix):
        if not (expert_sets := find_expert_sets(module)):
            continue
        if (signature := module_signature(module)) not in by_signature:
            stacks = [stack for names in expert_sets for stack in names]
            traced = TracedBlock(_find_router(name, module, stacks, hidden), {})
            for names in expert_sets:
                traced.stacks.update(expert_layouts(module, names))
            by_signature[signature] = traced
        blocks[name] = by_signature[signature]
    _refuse_unstacked_experts(decoder, prefix, hidden, blocks)
    return blocks


def find_expert_sets(block: nn.Module) -> list[list[str]]:
    """Name the 3-D weights of a module's children, grouped by the set of experts that they form."""
    declared = []
    others = []
    for key, child in block.named_children():
        stacks = {f"{key}.{n}": p for n, p in child.named_parameters(recurse=False) if p.ndim == 3}
        if declares_layout(child) and stacks:
            declared.append(list(stacks))
        elif not isinstance(child, CONVOLUTIONS):
            others += [name for name, stack in stacks.items() if min(stack.shape[1:]) > 1]
    # Experts project up and then down, so a lone 3-D tensor is something else.
    return [*declared, others] if len(others) > 1 else declared


def module_signature(module: nn.Module) -> Hashable:
    """Return a module's class and shapes. Modules that agree in those are traced only once."""
    return type(module), *((name, t.shape) for name, t in module.state_dict(keep_vars=True).items())


def _find_router(name: str, block: nn.Module, stacks: list[str], hidden: int) -> dict[str, Role]:
    """Find a block's router by running the whole block, or else each child that has no experts."""
    error = None
    # A whole layer would pass its attention through the router too, so its children run alone.
    if not isinstance(block, GradientCheckpointingLayer):
        router, error = _trace(block, hidden, stacks)
        if router:
            return router
    router = {
        f"{key}.{tensor}": role
        for key, child in block.named_children()
        if not any(stack.startswith(f"{key}.") for stack in stacks)
        if any(tensor.ndim > 1 for tensor in child.state_dict().values())  # as a router's matrix is
        for tensor, role in _trace(child, hidden)[0].items()
    }
    if router:
        return router
    cause = ""
    if error and not isinstance(error, _ExpertsReachedError):
        cause = f" Check the configuration: the block stopped at {short_message(error)}"
    raise LowrollError(
        f"Unsupported architecture: {name}.{stacks[0]} looks like expert weights, but no "
        f"router was found in {type(block).__name__}, so no plan for it would be safe.{cause}"
    )


def _trace(
    module: nn.Module, hidden: int, stacks: Collection[str] = (), ops: Any = _SELECTION_OPS
) -> tuple[dict[str, Role], Exception | None]:
    """Try each usual way to call a module. Return its router, or what stopped the first call."""
    calls: list[tuple[Any, Any]] = [((1, 2, hidden), ()), ((2, hidden), ())]
    if stacks:  # A block with a hash router takes the token ids too.
        calls.append(((1, 2, hidden), (torch.empty(1, 2, dtype=torch.long, device="meta"),)))
    errors = []
    for shape, args in calls:
        tracer = _RouterTracer(module, stacks, ops)
        errors.append(tracer.run(module, shape, *args))
        if Role.ROUTER in tracer.router.values():
            return tracer.router, None
    return {}, errors[0]


def selects_by_max(module: nn.Module, hidden: int) -> bool:
    """Say whether a block or a router takes one maximum after another, and never a top-k."""
    stacks = [stack for names in find_expert_sets(module) for stack in names]
    by_top_k, by_max = (_trace(module, hidden, stacks, (op,))[0] for op in (aten.topk, aten.max))
    return bool(by_max) and not by_top_k


def _refuse_unstacked_experts(
    decoder: nn.Module, prefix: str, hidden: int, blocks: Collection[str]
) -> None:
    """Refuse a module that takes a top-k yet has no stacks, as its experts would be skipped."""
    seen = set()
    for name, module in _sublayers(decoder, prefix, skip=blocks):
        if name in blocks or (signature := module_signature(module)) in seen:
            continue
        seen.add(signature)
        # A module with a convolution mixes along the sequence, and is slow to trace.
        if any(isinstance(inner, CONVOLUTIONS) for inner in module.modules()):
            continue
        router, _ = _trace(module, hidden, ops=(aten.topk,))
        if router and not any(block.startswith(f"{name}.") for block in blocks):
            raise LowrollError(
                f"Unsupported architecture: {name}.{min(router)} is a router, but the experts of "
                f"{type(module).__name__} are not stacks of matrices, so they would be skipped."
            )


def _sublayers(
    decoder: nn.Module, prefix: str, skip: Collection[str]
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the named children of each decoder layer that is not in `skip`."""
    for name, layer in decoder.named_modules(prefix=prefix):
        if isinstance(layer, GradientCheckpointingLayer) and name not in skip:
            yield from ((f"{name}.{key}", child) for key, child in layer.named_children())
