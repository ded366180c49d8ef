"""LoRA adapters that stay apart from the weights, as an engine applies them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
import xxhash
from torch import Tensor, nn

from lowroll.errors import LowrollError, check_integer, short_list, suggestion
from lowroll.kernels import check_finite, check_tensor
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.keep import match_keep
from lowroll.planning.multimodal import text_name

MAX_RANK = 1024
_FINGERPRINT_VALUES = 4096
# PEFT could not load an adapter on these, so they get none unless they are named.
_REFUSED_BY_PEFT = {"nemotron_h": (".out_proj.weight",)}


@dataclass(frozen=True, eq=False)
class LoraFactors:
    """The adapter of one entry of a plan. It adds `scale` × (x aᵀ) b to each matrix's output.

    Attributes:
        a: [E, rank, K], which is PEFT's A. E is 1 unless the entry is a stack of experts.
        b: [E, rank, N], which is PEFT's B transposed. Where gate and up are fused, they share `a`,
            and N runs over both in the entry's own order.
        scale: alpha / rank.
    """

    a: Tensor
    b: Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[1]


@dataclass(frozen=True, eq=False)
class Lora:
    """A whole set of adapters.

    Attributes:
        factors: each adapted entry's, by its name in the plan.
        base: the `fingerprints` of the model that they were trained on, as far as those are known.
    """

    factors: Mapping[str, LoraFactors]
    base: Mapping[str, str] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        """Each entry's `a` and then its `b`."""
        return [tensor for each in self.factors.values() for tensor in (each.a, each.b)]

    @property
    def nbytes(self) -> int:
        """Their size in fp32, in which they are held and sent."""
        return sum(tensor.numel() for tensor in self.tensors) * torch.float32.itemsize

    def check_shapes(self, plan: Plan) -> None:
        """Refuse adapters that a model has no place for. No value is read."""
        entries = {entry.name: entry for entry in adaptable(plan)}
        for name, each in self.factors.items():
            if name not in entries:
                raise LowrollError(
                    f"The adapter has factors for {name}, and this {plan.model_type} model has no "
                    f"such linear layer or experts.{suggestion(name, entries)}"
                )
            for tensor in (each.a, each.b):
                check_tensor(tensor, f"the adapter of {name}")
            rank = each.rank if each.a.ndim == 3 else 1
            check_integer(f"The rank of the adapter of {name}", rank, least=1, most=MAX_RANK)
            needed = factor_shapes(entries[name], rank)
            if (each.a.shape, each.b.shape) != needed:
                raise LowrollError(
                    f"The adapter is for another model: its factors for {name} are "
                    f"{list(each.a.shape)} and {list(each.b.shape)}, as [experts, rank, width], "
                    f"and this model takes {list(needed[0])} and {list(needed[1])}."
                )
            if not math.isfinite(each.scale):
                raise LowrollError(f"The adapter of {name} has the scale {each.scale}.")

    def check_base(self, base: Mapping[str, str]) -> None:
        """Refuse adapters that were trained on other weights than have these `fingerprints`."""
        if differing := [name for name, own in self.base.items() if base.get(name, own) != own]:
            raise LowrollError(
                "The adapter is for another model: the one that it was trained on has other "
                f"values in {short_list(differing)}."
            )

    def check_finite(self) -> None:
        """Refuse NaN and inf."""
        for name, each in self.factors.items():
            check_finite(each.a, f"lora_A of {name}")
            check_finite(each.b, f"lora_B of {name}")


class LoraModule(nn.Module, ABC):
    """A module whose parameters are unmerged adapters. A sync of it moves nothing else."""

    @property
    @abstractmethod
    def lora(self) -> Lora:
        """The adapters in use, as views of the parameters."""


def lora_of(policy: object) -> Lora | None:
    """Return the adapters that are all of a policy, in any wrapper; None for any other policy."""
    if isinstance(policy, Lora):
        return policy
    modules = policy.modules() if isinstance(policy, nn.Module) else ()
    return next((module.lora for module in modules if isinstance(module, LoraModule)), None)


def adaptable(plan: Plan) -> list[Entry]:
    """List the entries that can have an adapter. Routers, embeddings and the LM head cannot."""
    return [entry for entry in plan.entries if entry.role in (Role.LINEAR, Role.EXPERTS)]


def lora_targets(plan: Plan, patterns: str | Iterable[str] | None, what: str) -> list[Entry]:
    """Find the entries that patterns select: by default, the linear layers outside the experts.

    The patterns are those of `keep=`. An error calls them `what`.
    """
    if patterns is None:
        left_out = _REFUSED_BY_PEFT.get(plan.model_type, ())
        return [e for e in plan.entries if e.role is Role.LINEAR and not e.name.endswith(left_out)]
    entries = adaptable(plan)
    try:
        matched = match_keep(patterns, entries)
    except LowrollError as error:
        message = str(error).replace("keep pattern", f"{what} pattern")
        message = message.replace("no tensor", "no linear layer or experts")
        message = message.replace("keep must", f"{what} must").replace("Keep all", "Adapt all")
        raise LowrollError(message) from None
    if not matched:
        raise LowrollError(f"{what} is empty. Name some layers, or leave it out for the default.")
    return [entry for entry in entries if entry.name in matched]


def factor_shapes(entry: Entry, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of an entry's `a` and `b`."""
    experts, outputs, inputs = entry.part_shape
    return (experts, rank, inputs), (experts, rank, outputs * entry.parts)


def fingerprinted(plan: Plan) -> list[Entry]:
    """Choose a few small tensors that no format changes, by which to recognize a model."""
    roles = (Role.EMBEDDING, Role.ROUTER, Role.NORM)
    kept = ([e for e in plan.entries if e.role is role and not e.scheme] for role in roles)
    return [entries[-1] for entries in kept if entries]


def fingerprints(tensors: Iterable[tuple[Entry, Tensor]]) -> dict[str, str]:
    """Hash the first values of the `fingerprinted` tensors in BF16. Of a matrix, that is a row."""
    found = {}
    for entry, tensor in tensors:
        first = tensor.detach().reshape(-1, tensor.shape[-1])[0, :_FINGERPRINT_VALUES]
        data = first.to("cpu", torch.bfloat16).contiguous().view(torch.uint8)
        found[text_name(entry.name)] = xxhash.xxh3_64_hexdigest(data.numpy().data)
    return found
