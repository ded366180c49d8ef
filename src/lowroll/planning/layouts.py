"""How stacks of experts are laid out: as their module declares, or else as it multiplies by them.

Shapes alone cannot say: gpt-oss's down projection is square, and so is Granite's gate with its up.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, short_list
from lowroll.planning.flow import INPUT, PRODUCTS, DataFlow, aten


@dataclass(frozen=True)
class ExpertLayout:
    """`inner` is an expert's inner width, for a stack of experts. `Entry` describes the rest."""

    parts: int = 1
    transposed: bool = False
    interleaved: bool = False
    inner: int | None = None


def declares_experts(module: nn.Module) -> bool:
    """Whether the module has transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "is_concatenated")


class _Products(DataFlow):
    def __init__(self, stacks: dict[str, Tensor]) -> None:
        super().__init__(stacks)
        self.transposed: dict[str, bool] = {}
        self.interleaved = False

    def after(self, op: Any, args: Any, result: Any) -> None:
        if op in PRODUCTS and INPUT not in (stacks := self.sources(args[-1])):
            # The right factor is [K, N]; if N is its fastest axis, it is stored that way.
            self.transposed |= dict.fromkeys(stacks, args[-1].stride(-1) == 1)
        elif op is aten.slice and args[4:] == (2,):  # a step of 2
            self.interleaved = True


def _orientation(module: Any, name: str, stack: Tensor) -> tuple[bool, bool]:
    """Whether one of a module's stacks is transposed, and whether the module interleaves."""
    if declares_experts(module):
        return module.is_transposed, not module.is_concatenated
    experts = len(stack)
    # Beside a token for each expert, a module may want the chosen experts with their weights, the
    # tokens' counts by expert, or every expert's weight. It branches on the ids, so they are real.
    ids = torch.zeros(experts, 2, dtype=torch.long, device="cpu")
    weights = torch.empty(experts, experts, dtype=stack.dtype, device="meta")
    for more in ((), (ids, weights.new_empty(ids.shape)), ([1] * experts,), (weights,)):
        for width in stack.shape[1:]:
            flow = _Products({name: stack})
            flow.run(module, (experts, width), *more)
            if name in flow.transposed:
                return flow.transposed[name], flow.interleaved
    raise LowrollError(
        f"Unsupported architecture: {type(module).__name__} does not show which axis of its "
        f"expert weights {name} is the input."
    )


def expert_layouts(block: nn.Module, stacks: list[str]) -> dict[str, ExpertLayout]:
    """The layouts of the stacks that make up one set of experts. The last projects down."""
    found = {}
    for name in stacks:
        stack = block.get_parameter(name)
        module = block.get_submodule(name.rpartition(".")[0])
        transposed, interleaved = _orientation(module, name, stack)
        found[name] = (transposed, interleaved, (stack.mT if transposed else stack).shape)

    *ups, down = stacks
    transposed, _, (_, outer, inner) = found[down]
    layouts = {down: ExpertLayout(transposed=transposed, inner=inner)}
    for name in ups:
        transposed, interleaved, shape = found[name]
        for parts in (1, 2):
            if inner and shape[1:] == (parts * inner, outer):
                layouts[name] = ExpertLayout(parts, transposed, interleaved and parts == 2, inner)
    if not ups or len(layouts) < len(stacks):
        shapes = [f"{name} {list(block.get_parameter(name).shape)}" for name in stacks]
        raise LowrollError(
            f"Unsupported architecture: the expert weights of {type(block).__name__} "
            f"({short_list(shapes)}) do not fit together as up and down projections."
        )
    return layouts
