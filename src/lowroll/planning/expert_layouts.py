"""The memory layout of expert stacks: as their module declares it, or as its matmuls show it.

Shapes alone cannot tell: gpt-oss's down projection is square, and so is Granite's gate with its up.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, short_list
from lowroll.planning.data_flow import INPUT, MATMULS, DataFlow, aten


@dataclass(frozen=True)
class MatrixLayout:
    """The way in which a tensor holds its matrices. `Entry` describes the fields."""

    parts: int = 1
    transposed: bool = False
    interleaved: bool = False


def declares_layout(module: nn.Module) -> bool:
    """Say whether a module has transformers' interface for experts, which gives their layout."""
    return hasattr(module, "is_transposed") and hasattr(module, "is_concatenated")


class _MatmulTracer(DataFlow):
    """A tracer that reads the layout of stacks from the matmuls and slices applied to them."""

    def __init__(self, stacks: dict[str, Tensor]) -> None:
        super().__init__(stacks)
        self.transposed: dict[str, bool] = {}
        self.interleaved = False

    def after(self, op: Any, args: Any, result: Any) -> None:
        if op in MATMULS and INPUT not in (stacks := self.sources(args[-1])):
            # The right operand is [K, N]. If N is its fastest axis, it is stored that way.
            self.transposed |= dict.fromkeys(stacks, args[-1].stride(-1) == 1)
        elif op is aten.slice and args[4:] == (2,):  # a step of 2
            self.interleaved = True


def _orientation(block: nn.Module, name: str) -> tuple[bool, bool]:
    """Find out whether a block's stack is transposed, and whether its module interleaves."""
    module: Any = block.get_submodule(name.rpartition(".")[0])
    if declares_layout(module):
        return module.is_transposed, not module.is_concatenated
    stack = block.get_parameter(name)
    num_experts = len(stack)
    # Beside a token for each expert, a module may want the chosen experts with their weights, the
    # tokens' counts by expert, or every expert's weight. It branches on the ids, so they are real.
    topk_ids = torch.zeros(num_experts, 2, dtype=torch.long, device="cpu")
    scores = torch.empty(num_experts, num_experts, dtype=stack.dtype, device="meta")
    for args in ((), (topk_ids, scores.new_empty(topk_ids.shape)), ([1] * num_experts,), (scores,)):
        for width in stack.shape[1:]:
            tracer = _MatmulTracer({name: stack})
            tracer.run(module, (num_experts, width), *args)
            if name in tracer.transposed:
                return tracer.transposed[name], tracer.interleaved
    raise LowrollError(
        f"Unsupported architecture: {type(module).__name__} does not show which axis of its "
        f"expert weights {name} is the input."
    )


def expert_layouts(block: nn.Module, names: list[str]) -> dict[str, MatrixLayout]:
    """Find the layouts of the stacks that make up one set of experts. The last projects down."""
    orientations = {name: _orientation(block, name) for name in names}
    *ups, down = names

    transposed, _ = orientations[down]
    stack = block.get_parameter(down)
    _, hidden, inner = (stack.mT if transposed else stack).shape
    layouts = {down: MatrixLayout(transposed=transposed)}
    for name in ups:
        transposed, interleaved = orientations[name]
        stack = block.get_parameter(name)
        for parts in (1, 2):
            if inner and (stack.mT if transposed else stack).shape[1:] == (parts * inner, hidden):
                layouts[name] = MatrixLayout(parts, transposed, interleaved and parts == 2)
    if not ups or len(layouts) < len(names):
        shapes = [f"{name} {list(block.get_parameter(name).shape)}" for name in names]
        raise LowrollError(
            f"Unsupported architecture: the expert weights of {type(block).__name__} "
            f"({short_list(shapes)}) do not fit together as up and down projections."
        )
    return layouts
