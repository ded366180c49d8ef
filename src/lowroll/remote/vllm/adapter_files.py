"""Adapters as vLLM reads them, which is PEFT's two files under the checkpoint's own names.

A folder from `save_lora` has the names in memory and stacked experts, which most of vLLM's models
refuse or pass over.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from lowroll.checkpoint.adapters import CONFIG_NAME, WEIGHTS_NAME
from lowroll.errors import LowrollError
from lowroll.planning import Entry, Plan, Role
from lowroll.planning.modules import experts_module, module_of
from lowroll.planning.multimodal import text_name
from lowroll.weights.lora import Lora, LoraFactors, adaptable, factor_shapes
from lowroll.weights.mapping import saved_mappings, unstacked_mappings
from lowroll.weights.shards import split_parts

_STACKED_TYPES = ("gpt_oss", "qwen3_5_moe", "qwen3_vl_moe")  # vLLM's `is_3d_moe_weight`
_KEYS, _VALUES = ".k_proj.weight", ".v_proj.weight"
_ABSORBED = ".kv_b_proj.weight"  # Latent attention decodes with copies of its base weights.


def takes_stacks(plan: Plan) -> bool:
    """Say whether vLLM wants the adapters of this model's experts stacked, or else one by one."""
    return plan.model_type in _STACKED_TYPES


def for_served_model(lora: Lora, plan: Plan) -> Lora:
    """Name adapters as the served model's plan does, and refuse those that vLLM cannot apply."""
    entries = {text_name(entry.name): entry for entry in adaptable(plan)}
    names = {name: entry.name for name, entry in entries.items()}
    lora = Lora({names.get(text_name(name), name): each for name, each in lora.factors.items()})
    lora.check_shapes(plan)
    lora.check_finite()
    for name in lora.factors:
        entry = entries[text_name(name)]
        if name.endswith(_ABSORBED):
            reason = "would apply it to prompts, and not while it decodes"
        elif entry.role is Role.LINEAR and any(piece.rearranged for piece in entry.pieces):
            reason = "holds that layer rearranged"
        else:
            continue
        raise LowrollError(
            f"The adapter has factors for {name}, and vLLM {reason}. Leave it out of the targets."
        )
    return lora


def write_adapters(folder: Path, lora: Lora, plan: Plan) -> None:
    """Write adapters that are `for_served_model`. Each scale goes into its B, and alpha is r."""
    rank = max(each.rank for each in lora.factors.values())
    tensors = {}
    for module, a, b in _modules(lora, plan):
        for letter, values in (("A", a), ("B", b)):
            own = values.clone(memory_format=torch.contiguous_format)  # Gate and up share an A.
            tensors[f"base_model.model.{module}.lora_{letter}.weight"] = own
    targets = sorted({key.split(".")[-3] for key in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / CONFIG_NAME).write_text(json.dumps(config))
    save_file(tensors, folder / WEIGHTS_NAME, {"format": "pt"})
    (folder / WEIGHTS_NAME).chmod((folder / CONFIG_NAME).stat().st_mode)  # or only its owner reads


def _modules(lora: Lora, plan: Plan) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each of vLLM's modules with its A [rank, K] and its B [N, rank]."""
    names = {entry.name for entry in plan.entries}
    for entry, factors in _with_whole_experts(lora, plan):
        a, b = (x.detach().to("cpu", torch.float32) for x in (factors.a, factors.b))
        b = b.mT * factors.scale
        mappings = saved_mappings(entry)
        if entry.role is Role.EXPERTS and takes_stacks(plan):
            # As in PEFT, the wrapper of gate and up lies within that of down.
            module = experts_module(entry) + (".base_layer" if entry.parts == 2 else "")
            yield module, a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
            continue
        if entry.role is Role.EXPERTS and mappings[0].is_stack:
            mappings = list(unstacked_mappings(entry, experts_module(entry)))
        for piece in (mapping.tensor for mapping in mappings):
            own = b if piece.part is None else split_parts(entry, b)[piece.part]
            yield module_of(piece.name), a[piece.expert or 0], own[piece.expert or 0]
        if entry.name.endswith(_KEYS) and entry.name.replace(_KEYS, _VALUES) not in names:
            # Where keys serve as values, as in Gemma 4, vLLM holds their matrix twice.
            yield module_of(entry.pieces[0].name.replace(_KEYS, _VALUES)), a[0], b[0]


def _with_whole_experts(lora: Lora, plan: Plan) -> Iterator[tuple[Entry, LoraFactors]]:
    """List the adapters, and zeros for the other matrices of adapted experts, as vLLM needs all."""
    stacks = [entry for entry in plan.entries if entry.role is Role.EXPERTS]
    ranks = {experts_module(e): lora.factors[e.name].rank for e in stacks if e.name in lora.factors}
    for entry in adaptable(plan):
        if entry.name in lora.factors:
            yield entry, lora.factors[entry.name]
        elif entry.role is Role.EXPERTS and (rank := ranks.get(experts_module(entry))):
            a, b = map(torch.zeros, factor_shapes(entry, rank))
            yield entry, LoraFactors(a, b, 1.0)
