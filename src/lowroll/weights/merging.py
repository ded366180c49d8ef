"""A model's tensors under transformers' names, with whatever PEFT has added merged in."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowroll.errors import LowrollError, short_message
from lowroll.planning.hf_models import check_mergeable

# What torch.compile, activation checkpointing, FSDP, DDP and PEFT add to a name.
_INNER_WRAPPERS = re.compile(
    r"(?<![^.])"
    r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer|token_adapter)\."
)
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")

Adapter = tuple[Any, str]
"""One of PEFT's layers, and the name of an adapter in it."""


def hf_name(name: str) -> str:
    """Strip a tensor's or module's name of what wrappers have added to it."""
    return _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", name))


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather a tensor if it is sharded, in which case every rank must call this.

    Each rank has a batch of its own, so the backward pass sums their gradients.
    """
    if not hasattr(tensor, "full_tensor"):
        return tensor
    from torch.distributed.tensor import Partial

    sharded: Any = tensor
    return sharded.full_tensor(grad_placements=[Partial()] * sharded.device_mesh.ndim)


def local_tensor(tensor: Tensor) -> Tensor:
    """View this rank's FSDP shard of a DTensor, or all of a plain tensor, without autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@dataclass(eq=False)
class MergedParameter:
    """A tensor of a model, and the adapters that change it.

    Attributes:
        base: the tensor without them.
        adapters: the active ones, from the outermost layer inwards.
        key: the tensor's name within the module that those layers wrap.
    """

    base: Tensor
    adapters: list[Adapter]
    key: str = "weight"

    def __call__(self) -> Tensor:
        """Merge the adapters in fp32. The model is left as it is."""
        return self.onto(full_tensor(self.base)) if self.adapters else self.base

    def onto(self, base: Tensor) -> Tensor:
        """Merge the adapters into a base tensor that has been gathered already."""
        if len(self.adapters) == 1 and _is_dora(*self.adapters[0]):
            return _merge_dora(base.float(), *self.adapters[0])
        if not all(_is_plain_lora(*each) for each in self.adapters):
            return _merge_by_peft(self.adapters, self.key)
        for layer, adapter in self.adapters:
            base = base.float() + _delta_weight(layer, adapter)
        return base

    @property
    def scales(self) -> list[tuple[str, object]]:
        """Each adapter's name and scaling, which change the merged tensor but are no tensors."""
        scalings = ((name, vars(layer).get("scaling")) for layer, name in self.adapters)
        return [(name, s.get(name) if isinstance(s, dict) else s) for name, s in scalings]


def merged_parameters(model: nn.Module, keep_vars: bool = True) -> dict[str, MergedParameter]:
    """Return the state dict under transformers' names, with adapters attached to their tensors."""
    check_mergeable(model)
    state = model.state_dict(keep_vars=keep_vars)
    tensors = {hf_name(name): tensor for name, tensor in state.items()}
    adapters: dict[str, list[Adapter]] = {}
    keys: dict[str, str] = {}
    module: Any
    for name, module in model.named_modules():
        prefix = hf_name(f"{name}.")
        children = module._modules
        if "base_layer" in children and hasattr(type(module), "adapter_layer_names"):
            # In a tuner's layer, only the tensors of the module that it wraps stay.
            for own in (*children, *module._parameters, *module._buffers):
                tensors.pop(prefix + own, None)
            _pop_under(tensors, *(f"{prefix}{own}." for own in children))
            for adapter in _unmerged_adapters(module):
                for key in _adapted_keys(module, adapter):
                    adapters.setdefault(prefix + key, []).append((module, adapter))
                    keys[prefix + key] = key
        elif "modules_to_save" in children and "original_module" in children:
            # Of a module that is trained in full, the copy in use takes the original's name.
            in_use = f"{prefix}{_copy_in_use(module)}."
            for key, tensor in _pop_under(tensors, prefix).items():
                if key.startswith(in_use):
                    tensors[prefix + key.removeprefix(in_use)] = tensor
    _pop_under(tensors, "base_model.")  # what the layers of a tuner such as VeRA share
    return {
        name: MergedParameter(tensor, adapters.get(name, []), keys.get(name, "weight"))
        for name, tensor in tensors.items()
    }


def _pop_under(tensors: dict[str, Tensor], *prefixes: str) -> dict[str, Tensor]:
    """Remove and return the tensors whose names have any of these prefixes."""
    names = [name for name in tensors if name.startswith(prefixes)]
    return {name: tensors.pop(name) for name in names}


def _copy_in_use(wrapper: Any) -> str:
    """Name the child of PEFT's `modules_to_save` wrapper that the forward pass runs."""
    active = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.modules_to_save]
    if active and not wrapper.disable_adapters:
        return f"modules_to_save.{active[0]}"
    return "original_module"


def _unmerged_adapters(layer: Any) -> list[str]:
    """Name the active adapters that a layer holds, unless they are disabled or merged already."""
    if layer.disable_adapters or layer.merged:
        return []
    holders = [getattr(layer, name) for name in layer.adapter_layer_names]
    return [adapter for adapter in layer.active_adapters if any(adapter in h for h in holders)]


def _adapted_keys(layer: Any, adapter: str) -> list[str]:
    """Name the tensors of the wrapped module that an adapter may change."""
    if _is_plain_lora(layer, adapter) or _is_dora(layer, adapter):
        return [vars(layer).get("parameter_name", "weight")]
    return list(layer.get_base_layer().state_dict())


def _is_lora(layer: Any, adapter: str) -> bool:
    return "lora_A" in layer._modules and not layer.lora_bias.get(adapter)


def _is_plain_lora(layer: Any, adapter: str) -> bool:
    return _is_lora(layer, adapter) and adapter not in layer.lora_variant


def _is_dora(layer: Any, adapter: str) -> bool:
    is_linear = isinstance(layer.get_base_layer(), nn.Linear)
    return is_linear and _is_lora(layer, adapter) and adapter in layer.lora_magnitude_vector


class _DeltaWeight(nn.Module):
    """A layer's `get_delta_weight` as a forward pass, which can be given other parameters."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, adapter: str) -> Tensor:
        return self.layer.get_delta_weight(adapter)


def _delta_weight(layer: Any, adapter: str) -> Tensor:
    """Multiply LoRA's factors. Sharded ones are gathered first, so the ranks change no bit."""
    gathered = {
        f"layer.{name}": full_tensor(factor)
        for name, factor in layer.named_parameters()
        if hasattr(factor, "full_tensor") and not name.startswith("base_layer.")
    }
    if not gathered:
        return layer.get_delta_weight(adapter).float()
    return torch.func.functional_call(_DeltaWeight(layer), gathered, (adapter,)).float()


def _merge_dora(base: Tensor, layer: Any, adapter: str) -> Tensor:
    """Give each row its trained length. As in DoRA's paper, no gradient flows through the norm."""
    direction = base + _delta_weight(layer, adapter)
    magnitude = full_tensor(layer.lora_magnitude_vector[adapter].weight).float()
    return (magnitude / torch.linalg.norm(direction, dim=1).detach())[:, None] * direction


def _merge_by_peft(adapters: list[Adapter], key: str) -> Tensor:
    """Let PEFT merge any tuner, in an fp32 copy of the layer. That gives no gradient."""
    outermost = adapters[0][0]
    kind = f"{type(outermost).__module__}.{type(outermost).__name__}"
    if torch.is_grad_enabled() and any(p.requires_grad for p in outermost.parameters()):
        raise LowrollError(
            f"Exact mode trains LoRA and DoRA, but has no gradient for this {kind}. Use one of "
            "those, or train it without exact mode."
        )
    # This is deepcopy's memo, so the copied layers get these tensors and are then found by id.
    copies: dict[int, Any] = {}
    for tensor in (*outermost.parameters(), *outermost.buffers()):
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        new = full_tensor(tensor).detach().to(dtype, copy=True)
        copies[id(tensor)] = nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
    try:
        layers = copy.deepcopy(list(dict.fromkeys(layer for layer, _ in adapters)), copies)
        before = layers[0].get_base_layer().state_dict().keys()
        with torch.no_grad():
            for layer in reversed(layers):
                names = [name for original, name in adapters if copies[id(original)] is layer]
                layer.merge(adapter_names=names)
        merged = layers[0].get_base_layer().state_dict()
    except Exception as error:  # each tuner refuses in its own way
        raise LowrollError(
            f"PEFT cannot merge this {kind} into the weights: {short_message(error)}"
        ) from error
    if added := merged.keys() - before:
        raise LowrollError(f"This {kind} adds a {min(added)} that the model has no place for.")
    return merged[key]
