"""LoRA policies whose adapters change the model, and the same adapters in PEFT."""

import re

import peft
import torch

from lowroll import lora_policy
from lowroll.planning import Role
from lowroll.weights.lora import adaptable


def everything(engine):
    """List the patterns that select every linear layer and all routed experts."""
    return [entry.name for entry in adaptable(engine.plan)]


@torch.no_grad()
def trained(engine, seed=0, rank=4, targets=everything, size=0.03):
    """Make a policy whose `lora_B` are random."""
    torch.manual_seed(seed)
    policy = lora_policy(engine, rank, 2 * rank, targets(engine) if callable(targets) else targets)
    for name, parameter in policy.named_parameters():
        if name.endswith("lora_B"):
            parameter.copy_(torch.randn(parameter.shape) * size)
    return policy


def in_peft(hf_model, policy):
    """Give a model the policy's adapters through PEFT, without a file.

    Returns PEFT's model, and a function that lays its gradients out as the policy's are.
    """
    factors = policy.lora.factors
    first = next(iter(factors.values()))
    stacks = [e.name for e in policy.plan.entries if e.role is Role.EXPERTS and e.name in factors]
    modules = [name.removesuffix(".weight") for name in factors if name not in stacks]
    # PEFT refuses some Mamba layers by their type's name, and reads `up_proj` as the experts' too.
    model_type, hf_model.config.model_type = hf_model.config.model_type, "unnamed"
    config = peft.LoraConfig(
        r=first.rank,
        lora_alpha=first.scale * first.rank,
        target_modules="|".join(map(re.escape, modules)) or [],
        target_parameters=stacks or None,
    )
    wrapped = peft.get_peft_model(hf_model, config).eval()
    hf_model.config.model_type = model_type
    layers = {}
    for path, layer in hf_model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            key = vars(layer).get("parameter_name", "weight")
            layers[f"{path.replace('.base_layer', '')}.{key}"] = layer
    assert layers.keys() == factors.keys()

    def views(name, pick):
        a, b = (pick(getattr(layers[name], key).default.weight) for key in ("lora_A", "lora_B"))
        experts = len(factors[name].a)
        pair = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 1, 0)
        # Llama 4 does not declare that its stacks are [E, K, N], so PEFT's A is on their outputs.
        return pair[::-1] if name in stacks and model_type.startswith("llama4") else pair

    for name, own in factors.items():
        for view, values in zip(views(name, lambda p: p.data), (own.a, own.b), strict=True):
            view.copy_(values.detach())

    def gradients():
        return {
            f"{name.removesuffix('.weight')}.{key}": view if name in stacks else view[0]
            for name in factors
            if layers[name].lora_A.default.weight.grad is not None
            for key, view in zip(("lora_A", "lora_B"), views(name, lambda p: p.grad), strict=True)
        }

    return wrapped, gradients
