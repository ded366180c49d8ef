"""Adapters beside a model's packed weights: which factors go with which matrix of the kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowroll.errors import LowrollError
from lowroll.kernels import Kernels, LowRank, Weight
from lowroll.planning import Entry, Plan, Role
from lowroll.utils import memory
from lowroll.weights.lora import Lora, LoraFactors
from lowroll.weights.shards import split_parts

Rearrangement = Callable[[Tensor], list[Tensor]]
"""A function that cuts a matrix [N, K] into the stacks that a layer multiplies by."""

_ALIGNMENT = 16  # values, which make a cache line


def split_factors(
    entry: Entry, factors: LoraFactors, into_stacks: Rearrangement | None
) -> list[LowRank]:
    """Divide an entry's adapter among the stacks that hold the entry, differentiably.

    The results are views, unless gate and up are interleaved.
    """
    a, b, scale = factors.a, factors.b, factors.scale
    if not into_stacks:
        return [LowRank(a, _with_whole_rows(part.mT), scale) for part in split_parts(entry, b.mT)]
    # A rearrangement only moves rows, and perhaps transposes, so B can go through it too.
    parts = []
    stacks = into_stacks(torch.empty(entry.shape, device="meta"))
    for stack, rows in zip(stacks, into_stacks(b[0].T), strict=True):
        shared = a.expand(len(stack), -1, -1)
        is_transposed = stack.stride(-1) != 1
        own = (rows, shared) if is_transposed else (shared, rows.mT)
        parts.append(LowRank(*own, scale))
    return parts


def _with_whole_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def adapt(kernels: Kernels, entry: Entry, weight: Weight, adapter: LowRank) -> Weight:
    """Attach an adapter to one of an entry's stacks, or refuse if its kernels apply none."""
    if not hasattr(weight, "adapted"):
        raise LowrollError(
            f"The backend {kernels.name} applies no adapter to {entry.name}, as its weights have "
            "no `adapted` method."
            + (" Adapt only the linear layers." if entry.role is Role.EXPERTS else "")
        )
    own: Any = weight
    return own.adapted(adapter)


class HeldAdapters:
    """An engine's own copy of some adapters, in fp32 and in one block of memory.

    Attributes:
        lora: the adapters, as views of that block.
        parts: the adapter of each stack, by the name of its entry.
    """

    def __init__(
        self,
        pattern: Lora,
        entries: Mapping[str, Entry],
        rearranged: Mapping[str, Rearrangement],
        device: torch.device,
    ) -> None:
        """Allocate room for adapters like `pattern`, which `fill` then copies in."""
        shapes = [tensor.shape for tensor in pattern.tensors]
        sizes = [-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
        self._values = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        runs = zip(self._values.split(sizes), shapes, strict=True)
        views = (run[: shape.numel()].view(shape) for run, shape in runs)
        factors = {
            name: LoraFactors(next(views), next(views), each.scale)
            for name, each in pattern.factors.items()
        }
        self.lora = replace(pattern, factors=factors)
        self._entries, self._rearranged = entries, rearranged
        self.parts = {name: self._split(name) for name in factors}

    def _split(self, name: str) -> Sequence[LowRank]:
        factors = self.lora.factors[name]
        return split_factors(self._entries[name], factors, self._rearranged.get(name))

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def fits(self, lora: Lora, device: torch.device) -> bool:
        """Say whether this is room on a device for these adapters, whose shapes are checked."""

        def layout(of: Lora) -> list[tuple[str, int, float]]:
            return [(name, each.rank, each.scale) for name, each in of.factors.items()]

        return self._values.device == device and layout(lora) == layout(self.lora)

    def attach(self, packed: dict[str, list[Weight]], kernels: Kernels) -> dict[str, list[Weight]]:
        """Return a copy of a table of packed weights, in which each has its adapter."""
        return packed | {
            name: [
                adapt(kernels, self._entries[name], weight, adapter)
                for weight, adapter in zip(packed[name], parts, strict=True)
            ]
            for name, parts in self.parts.items()
        }

    @torch.no_grad()
    def fill(self, lora: Lora) -> None:
        """Copy in adapters that it `fits`, and refuse any that are not finite."""
        if not lora.factors:
            return
        torch._foreach_copy_(self.lora.tensors, lora.tensors)
        self.lora = replace(self.lora, base=lora.base)
        for name, parts in self.parts.items():
            if self._entries[name].interleaved:
                torch._foreach_copy_([p.b for p in parts], [p.b for p in self._split(name)])
        if not torch.stack(self._values.aminmax()).isfinite().all():
            self.lora.check_finite()


class AdapterPool:
    """The memory for one model's adapters.

    Attributes:
        spare: adapters that are no longer in use, whose memory the next ones take if they fit.
    """

    def __init__(self, plan: Plan, rearranged: Mapping[str, Rearrangement]) -> None:
        self.spare: HeldAdapters | None = None
        self._entries = {entry.name: entry for entry in plan.entries}
        self._rearranged = rearranged

    def hold(self, lora: Lora, device: torch.device) -> HeldAdapters:
        """Copy adapters to a device."""
        held, self.spare = self.spare, None
        if not (held and held.fits(lora, device)):
            memory.require(lora.nbytes, "holding the adapters", "Lower their rank.", device)
            held = HeldAdapters(lora, self._entries, self._rearranged, device)
        held.fill(lora)
        return held
