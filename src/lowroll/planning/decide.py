"""`lowroll.plan`: deciding, once, what is quantized."""

import math
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from lowroll.errors import LowrollError, check_integer
from lowroll.formats import format_name, scheme_for
from lowroll.planning.keep import kept_by
from lowroll.planning.names import disk_pieces
from lowroll.planning.records import Entry, Plan, Role
from lowroll.planning.roles import tensor_uses
from lowroll.planning.source import Model, read_config, skeleton


def plan(
    model: Model,
    format: str = "fp8_block",
    *,
    keep: Iterable[str] | None = None,
    quantize_router: bool = False,
    tensor_parallel: int = 1,
) -> Plan:
    """Decide which tensors are quantized. Only the model's configuration is read.

    Linear layers and experts are quantized. Routers and their biases, shared-expert gates,
    embeddings, the LM head, norms, convolutions and vision towers are kept.

    Args:
        model: a Hub name, a folder or a transformers model.
        format: `fp8_block` (also `fp8`) or `bf16`.
        keep: more tensors to keep, as patterns that match at dots: `self_attn`, `layers.0`.
        quantize_router: quantize the routers' matrices too. This is for comparison only.
        tensor_parallel: refuse unless the experts split into whole blocks over this many ranks.
    """
    format = format_name(format)
    check_integer("tensor_parallel", tensor_parallel, least=1)
    result = plan_skeleton(skeleton(read_config(model)), format, keep, quantize_router)
    _check_expert_shards(result, tensor_parallel)
    return result


def plan_skeleton(
    model: PreTrainedModel, format: str, keep: Iterable[str] | None, quantize_router: bool
) -> Plan:
    """The plan for a stock model on the meta device."""
    scheme = scheme_for(format)
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(name)
    tensors = {first: tensor for tensor, (first, *_) in names.items()}
    uses, pieces = tensor_uses(model, tensors), disk_pieces(model, tensors)
    if quantize_router and not (scheme and any(u.role is Role.ROUTER for u in uses.values())):
        raise LowrollError(
            "Quantizing the router needs a quantized format and an MoE model, not "
            f"{format} and {model.config.model_type}."
        )

    entries = []
    for name, tensor in tensors.items():
        use = uses[name]
        chosen, reason = None, use.role.value
        if use.role in (Role.LINEAR, Role.EXPERTS):
            chosen, reason = scheme, reason if scheme else f"the format is {format}"
        elif use.role is Role.ROUTER and quantize_router:
            chosen, reason = scheme, "router, quantized on request"
        entries.append(
            Entry(
                name=name,
                shape=tuple(tensor.shape),
                dtype=tensor.dtype,
                role=use.role,
                scheme=chosen,
                reason=reason,
                pieces=pieces[name],
                tied=tuple(names[tensor][1:]),
                parts=use.parts,
                transposed=use.transposed,
            )
        )

    kept = kept_by(keep, entries)
    for index, entry in enumerate(entries):
        if entry.scheme and entry.name in kept:
            reason = f"matches the keep pattern {kept[entry.name]!r}"
            entries[index] = replace(entry, scheme=None, reason=reason)
    return Plan(model.config.model_type, format, tuple(entries))


def _check_expert_shards(plan: Plan, ranks: int) -> None:
    """Servers split an expert along its inner width, and a block cannot straddle two ranks."""
    blocks: dict[str, Entry] = {}
    for entry in plan.entries:
        if entry.role is Role.EXPERTS and entry.scheme:
            blocks.setdefault(entry.name.rpartition(".")[0], entry)
    for entry in blocks.values():
        assert entry.scheme
        width, side = entry.part_shape[1], math.lcm(*entry.scheme.block)
        working = [n for n in range(1, width + 1) if n == 1 or width % (n * side) == 0]
        if ranks not in working:
            raise LowrollError(
                f"Experts of width {width} ({entry.name}) do not split into whole blocks of "
                f"{side} over {ranks} tensor-parallel ranks. Rank counts that work: "
                f"{', '.join(map(str, working))}. Expert parallelism has no such limit."
            )
