"""`lowroll.lora_policy`: a policy that trains adapters on an engine's own packed weights."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lowroll.checkpoint.lora_files import read_lora, save_lora
from lowroll.engine import Engine, core_of
from lowroll.errors import LowrollError, check_integer
from lowroll.model import InferenceModel, ModelWeights
from lowroll.model.adapters import adapt, split_factors
from lowroll.planning import Entry, Plan, Role, meta_model
from lowroll.policy.exact.forward import EngineForward
from lowroll.policy.exact.linear import TrainedMatrix
from lowroll.policy.exact.source import DifferentiableWeights
from lowroll.utils import memory
from lowroll.utils.isolation import isolated
from lowroll.weights.lora import (
    MAX_RANK,
    Lora,
    LoraFactors,
    LoraModule,
    factor_shapes,
    lora_targets,
)

_RANK, _ALPHA = 16, 32


@isolated()
def lora_policy(
    engine: Engine,
    rank: int | None = None,
    alpha: float | None = None,
    targets: str | Iterable[str] | None = None,
) -> "LoraPolicy":
    """Return a policy on the engine's own packed weights, whose only parameters are adapters.

    `score` equals the engine's logprobs bit for bit, whenever `engine.sync(policy)` has followed
    the latest change. The adapters start as PEFT's do, from torch's random generator, and add
    nothing. If the engine has adapters already, the policy goes on from a copy of them.

    Args:
        engine: in any format. Nothing of it is copied.
        rank: of each adapter; 16 by default.
        alpha: an adapter's output is multiplied by alpha / rank; 32 by default.
        targets: patterns like those of `keep`, which select linear layers and routed experts. By
            default, every linear layer but the routed experts, the routers and the LM head.
    """
    if not isinstance(engine, Engine):
        raise LowrollError(
            f"lora_policy needs an Engine in this process, not {type(engine).__name__}. To sample "
            "on a server, build one here in the server's format, and sync the policy to the server."
        )
    if rank is not None:
        check_integer("rank", rank, least=1, most=MAX_RANK)
    is_number = isinstance(alpha, Real) and not isinstance(alpha, bool)
    if alpha is not None and not (is_number and 0 < alpha < math.inf):
        raise LowrollError(f"alpha must be a positive number, not {alpha!r}.")
    core = core_of(engine)
    entries = lora_targets(engine.plan, targets, "targets")
    if held := core.weights.adapters:
        _check_settings(held.lora, rank, alpha, None if targets is None else entries)
        lora = held.lora
    else:
        lora = _fresh_adapters(entries, rank or _RANK, alpha or _ALPHA, engine.device)
    policy = LoraPolicy(core.weights, core.model.config, lora)
    policy.forward.refresh()  # refuses kernels that apply no adapter
    return policy


def _fresh_adapters(entries: list[Entry], rank: int, alpha: float, device: torch.device) -> Lora:
    """Draw each A uniformly, within ±1/√K, on the CPU so that every device starts alike."""
    shapes = {entry.name: factor_shapes(entry, rank) for entry in entries}
    count = sum(math.prod(shape) for pair in shapes.values() for shape in pair)
    remedy = "Lower their rank, or adapt fewer layers."
    memory.require(count * torch.float32.itemsize, "holding the adapters", remedy, device)
    factors = {}
    for name, (a, b) in shapes.items():
        bound = a[-1] ** -0.5
        drawn = torch.empty(a, dtype=torch.float32).uniform_(-bound, bound)
        factors[name] = LoraFactors(drawn, drawn.new_zeros(()).expand(b), alpha / rank)
    return Lora(factors)


def _check_settings(
    held: Lora, rank: int | None, alpha: float | None, entries: list[Entry] | None
) -> None:
    """Refuse settings that contradict the adapters that an engine holds."""
    factors = held.factors.values()
    differs = {
        "rank": rank is not None and any(each.rank != rank for each in factors),
        "alpha": alpha is not None and any(each.scale != alpha / each.rank for each in factors),
        "targets": entries is not None and {e.name for e in entries} != held.factors.keys(),
    }
    if names := [name for name, is_other in differs.items() if is_other]:
        raise LowrollError(
            f"The engine holds adapters of another {' and '.join(names)}. To go on from them, call "
            "lora_policy(engine) alone. To start afresh, build the engine without them."
        )


class _Adapter(nn.Module):
    """One entry's factors, as `LoraFactors` has them. A linear layer's have no axis for experts."""

    def __init__(self, factors: LoraFactors, is_stack: bool, device: torch.device) -> None:
        super().__init__()
        self.lora_A, self.lora_B = (
            nn.Parameter(torch.empty_like(x, device=device).contiguous().copy_(x))
            for x in (each if is_stack else each[0] for each in (factors.a, factors.b))
        )
        self.scale = factors.scale

    @property
    def factors(self) -> LoraFactors:
        a, b = (x if x.ndim == 3 else x[None] for x in (self.lora_A, self.lora_B))
        return LoraFactors(a.float(), b.float(), self.scale)


class LoraPolicy(LoraModule):
    """A causal LM whose weights are an engine's, with adapters of its own. `lora_policy` makes one.

    Its parameters are named as the model's modules are, and end in `lora_A` and `lora_B`.

    Attributes:
        config: the model's configuration.
        is_gradient_checkpointing: whether the backward pass runs each layer again, which it does
            by default, rather than keep its activations.
    """

    forward: "_LoraForward"

    def __init__(self, weights: ModelWeights, config: PreTrainedConfig, lora: Lora) -> None:
        super().__init__()
        self.config = copy.deepcopy(config)
        self.is_gradient_checkpointing = True
        self._is_disabled = False
        self._adapters: dict[str, _Adapter] = {}
        stacks = {entry.name for entry in weights.plan.entries if entry.role is Role.EXPERTS}
        for name, factors in lora.factors.items():
            self._adapters[name] = _Adapter(factors, name in stacks, weights.device)
            _insert(self, name.removesuffix(".weight"), self._adapters[name])
        self.forward = _LoraForward(self, weights)

    @property
    def lora(self) -> Lora:
        adapters = {} if self._is_disabled else self._adapters
        factors = {name: adapter.factors for name, adapter in adapters.items()}
        return Lora(factors, self.forward.quantized.fingerprints)

    @property
    def plan(self) -> Plan:
        """The plan of the packed weights."""
        return self.forward.quantized.plan

    @property
    def device(self) -> torch.device:
        """The engine's device, on which the adapters must stay."""
        return self.forward.quantized.device

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Be the packed weights alone for a while, as the reference of a KL penalty is."""
        before, self._is_disabled = self._is_disabled, True
        try:
            yield
        finally:
            self._is_disabled = before

    def gradient_checkpointing_enable(self, *_: object, **__: object) -> None:
        """Keep only each layer's input for the backward pass. This takes transformers' name."""
        self.is_gradient_checkpointing = True

    def gradient_checkpointing_disable(self) -> None:
        """Keep every layer's activations, which is faster where they fit."""
        self.is_gradient_checkpointing = False

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save the adapters in PEFT's layout, which `Engine(..., adapter=folder)` reads too."""
        factors = {name: adapter.factors for name, adapter in self._adapters.items()}
        save_lora(folder, Lora(factors, self.lora.base), self.config, self.plan)


@torch.no_grad()
def load_adapters(policy: LoraPolicy, folder: str | os.PathLike[str]) -> None:
    """Copy what a policy of the same settings saved into this one's parameters, all or nothing."""
    own, stored = policy.lora, read_lora(folder, policy.config, policy.plan)
    stored.check_base(own.base)
    stored.check_finite()

    def settings(lora: Lora) -> dict[str, tuple[int, str]]:
        """Give each rank, and each scale as far as it survives being stored as an alpha."""
        return {name: (each.rank, f"{each.scale:.9g}") for name, each in lora.factors.items()}

    if settings(stored) != settings(own):
        raise LowrollError(
            f"The adapters in {folder} have another rank, alpha or targets than the policy's."
        )
    for name, factors in own.factors.items():
        factors.a.copy_(stored.factors[name].a)
        factors.b.copy_(stored.factors[name].b)


def _insert(root: nn.Module, path: str, module: nn.Module) -> None:
    """Add a module under a dotted name, with an empty module for each missing parent."""
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in root._modules:
            root.add_module(parent, nn.Module())
        root = root.get_submodule(parent)
    root.add_module(name, module)


class _AdaptedWeights(DifferentiableWeights):
    """An engine's packed weights, frozen, with a policy's adapters in place of the engine's."""

    def refresh(self, lora: Lora) -> Callable[[], None]:
        """Use these adapters, without a copy. Return what brings them back later."""
        quantized = self.quantized
        if quantized.location != quantized.device:
            raise LowrollError(
                "The engine is asleep, and this policy's weights are the engine's. Wake it first."
            )
        if moved := [x.device for x in lora.tensors if x.device != quantized.device]:
            raise LowrollError(
                f"The adapters are on {moved[0]}, and the engine's weights on {quantized.device}."
            )
        matrices: dict[str, list[TrainedMatrix]] = {}
        check = _guard(quantized, lora)
        for entry in self.plan.entries:
            if entry.name in quantized.packed:
                parts = self._parts(entry, lora.factors.get(entry.name), check)
                matrices |= dict.fromkeys((entry.name, *entry.tied), parts)

        def restore() -> None:
            check()
            self.matrices, self.vectors = matrices, quantized.vectors

        restore()
        return restore

    def _parts(
        self, entry: Entry, factors: LoraFactors | None, check: Callable[[], None]
    ) -> list[TrainedMatrix]:
        quantized = self.quantized
        frozen = partial(
            TrainedMatrix, input_quantizer=self._input_quantizer(entry.name), restore=check
        )
        weights = quantized.packed[entry.name]
        if factors is None:
            return [frozen(weight) for weight in weights]
        adapters = split_factors(entry, factors, quantized.rearranged.get(entry.name))
        return [
            frozen(adapt(quantized.kernels, entry, weight, adapter.detach()), adapter=adapter)
            for weight, adapter in zip(weights, adapters, strict=True)
        ]


def _guard(quantized: ModelWeights, lora: Lora) -> Callable[[], None]:
    """Return what refuses a backward pass if the weights or the adapters change from now on."""
    packed, epoch = quantized.packed, quantized.epoch
    versions = [(tensor, tensor._version) for tensor in lora.tensors]

    def check() -> None:
        if quantized.packed is not packed or quantized.epoch != epoch:
            cause = "The engine's weights were replaced or moved"
        elif any(tensor._version != version for tensor, version in versions):
            cause = "The adapters were changed"
        else:
            return
        raise LowrollError(
            f"{cause} between this forward pass and its backward pass. Call backward() first."
        )

    return check


class _LoraForward(EngineForward):
    """A `LoraPolicy`'s `forward`."""

    _not_copyable = (
        "A LoRA policy cannot be pickled, as its weights are an engine's. Call save_pretrained, "
        "and give that folder to an Engine as adapter=. copy.deepcopy works, and shares the engine."
    )
    _weights: _AdaptedWeights

    def __init__(self, policy: LoraPolicy, quantized: ModelWeights) -> None:
        super().__init__(_AdaptedWeights(quantized))
        self._policy = policy

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LoraForward":
        return _LoraForward(copy.deepcopy(self._policy, memo), self.quantized)

    def _meta_model(self) -> PreTrainedModel:
        return meta_model(self._policy.config)

    def refresh(self) -> InferenceModel:
        self._restore_weights = self._weights.refresh(self._policy.lora)
        self._checkpointing = self._policy.is_gradient_checkpointing and torch.is_grad_enabled()
        return self._model
