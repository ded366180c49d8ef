"""Tracing a module on the meta device, to learn which of its tensors each value came from."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
"""The matmul operations. Their last two arguments are the operands; one before those is a bias."""

INPUT = ""
"""The source of whatever depends on a module's input. No tensor has this name."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class DataFlow(TorchDispatchMode):
    """A dispatch mode that tracks which named tensors every other tensor was computed from.

    Subclasses watch the operations through `before` and `after`.
    """

    def __init__(self, named: dict[str, Tensor]) -> None:
        super().__init__()
        # Tensors hash by identity, and holding them here keeps an identity from being reused.
        self._sources = {tensor: frozenset([name]) for name, tensor in named.items()}

    def sources(self, value: Any) -> frozenset[str]:
        """Name the tensors that a tensor, or a list of them, was computed from."""
        found = [self._sources.get(tensor, frozenset()) for tensor in tensors_in(value)]
        return found[0] if len(found) == 1 else frozenset().union(*found)

    def forget(self, value: Any) -> None:
        """Treat a tensor, or a list of them, as computed from nothing."""
        for tensor in tensors_in(value):
            self._sources.pop(tensor, None)

    def before(self, op: Any, args: Any) -> None:
        """Observe an operation that is about to run, and may yet fail."""

    def after(self, op: Any, args: Any, result: Any) -> None:
        """Observe an operation that has succeeded."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.before(op.overloadpacket, args)
        result = op(*args, **(kwargs or {}))
        sources = self.sources((args, list((kwargs or {}).values())))
        self._sources.update(dict.fromkeys(tensors_in(result), sources))
        self.after(op.overloadpacket, args, result)
        return result

    def run(self, module: nn.Module, shape: tuple[int, ...], *args: Any) -> Exception | None:
        """Run a module on hidden states of this shape as far as it goes; return what stopped it.

        Much of an MoE block needs real values, so few run to the end on the meta device.
        """
        dtype = next((p.dtype for p in module.parameters() if p.is_floating_point()), None)
        hidden_states = torch.empty(shape, dtype=dtype, device="meta")
        self._sources[hidden_states] = frozenset([INPUT])
        try:
            with torch.no_grad(), torch.device("meta"), self:
                module(hidden_states, *args)
        except Exception as error:
            return error
        return None
