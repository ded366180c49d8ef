"""The planner, which decides once what is quantized."""

import warnings
from collections import defaultdict
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.formats import activations_for, scheme_for
from lowroll.planning.checkpoint_names import checkpoint_tensors
from lowroll.planning.head import with_int8_head
from lowroll.planning.keep import match_keep
from lowroll.planning.modules import fused_group, served_caution
from lowroll.planning.plan_file import Format, resolve_format
from lowroll.planning.plans import Entry, Plan, Role
from lowroll.planning.precision import Precision
from lowroll.planning.roles import TensorUse, tensor_uses
from lowroll.utils.isolation import isolated

MAX_EXPERT_MATRICES = 2**19
_UNQUANTIZED = Precision()


@isolated()
def make_plan(hf_model: PreTrainedModel, precision: Precision = _UNQUANTIZED) -> Plan:
    """Plan a transformers model on the meta device. By default nothing is quantized."""
    format = resolve_format(precision.format)
    if isinstance(format, str):
        plan = _plan_in_format(hf_model, format, precision)
    elif precision.activations or precision.selects_tensors:
        raise LowrollError(
            f"{format.source} settles what is kept and how activations are rounded, so give "
            "neither beside it."
        )
    else:
        plan = format.apply(make_plan(hf_model), hf_model.config.name_or_path)
    if precision.quantize_head:
        plan = with_int8_head(plan)

    for entry in plan.entries:
        if entry.scheme:
            entry.scheme.check_width(entry.part_shape[2], entry.pieces[0].name)
    if mixed := sorted(plan.quantized.keys() & plan.kept.keys()):
        raise LowrollError(
            f"Only part of {mixed[0]} would be quantized, but it is one tensor on disk. Keep all "
            f"of it, with the pattern {mixed[0]!r}."
        )
    return plan


def _plan_in_format(hf_model: PreTrainedModel, format: str, precision: Precision) -> Plan:
    """Give every linear layer and expert one format, except those that `precision` keeps."""
    scheme = scheme_for(format)
    activations = activations_for(scheme, precision.activations)
    uses = tensor_uses(hf_model)
    has_router = any(use.role is Role.ROUTER for use in uses.values())
    if precision.quantize_router and not (scheme and has_router):
        raise LowrollError(
            "Quantizing the router needs a quantized format and an MoE model, not "
            f"{format} and {hf_model.config.model_type}."
        )

    entries = []
    for entry in _unquantized_entries(hf_model, uses):
        caution = entry.caution
        if entry.role in (Role.LINEAR, Role.EXPERTS) and not (caution and caution.keeps):
            reason = entry.reason if scheme or caution else f"the format is {format}"
            entry = replace(entry, scheme=scheme, activations=activations, reason=reason)
        elif entry.role is Role.ROUTER and precision.quantize_router:
            reason = "router, quantized on request"
            entry = replace(entry, scheme=scheme, activations=activations, reason=reason)
        entries.append(entry)

    kept = match_keep(precision.keep, entries)
    for index, entry in enumerate(entries):
        if entry.scheme and entry.name in kept:
            reason = f"matches the keep pattern {kept[entry.name]!r}"
            entries[index] = replace(entry, scheme=None, activations="none", reason=reason)
    plan = Plan(hf_model.config.model_type, format, tuple(entries))
    if precision.quantize_head and plan.head and plan.head.name in kept:
        raise LowrollError(
            f"The keep pattern {kept[plan.head.name]!r} keeps the LM head, or an embedding that is "
            "tied to it, which quantize_head (--quantize-head) quantizes. Give only one of them."
        )
    return plan


def _unquantized_entries(hf_model: PreTrainedModel, uses: dict[Tensor, TensorUse]) -> list[Entry]:
    """Describe each tensor of the model, and leave all of them unquantized."""
    count = sum(len(t) * use.layout.parts for t, use in uses.items() if use.role is Role.EXPERTS)
    if count > MAX_EXPERT_MATRICES:
        raise LowrollError(
            f"The model has {count:,} expert matrices; the limit is {MAX_EXPERT_MATRICES:,}."
        )

    names = defaultdict(list)
    for name, tensor in hf_model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    for aliases in names.values():  # The name that is saved comes first.
        aliases.sort(key=lambda name: name in hf_model.all_tied_weights_keys)
    tensors = {aliases[0]: tensor for tensor, aliases in names.items()}
    on_disk = checkpoint_tensors(hf_model, tensors, uses)

    entries = []
    for name, tensor in tensors.items():
        role, layout, caution = uses[tensor]
        if role is Role.LINEAR:
            caution = served_caution(on_disk[name][0].name, caution)
        entry = Entry(
            name=name,
            shape=tuple(tensor.shape),
            dtype=tensor.dtype,
            role=role,
            scheme=None,
            reason=(caution or role).value,
            pieces=tuple(on_disk[name]),
            group=fused_group(name, tensors) if role is Role.LINEAR else name,
            tied=tuple(names[tensor][1:]),
            # A linear layer shows that it is fused by lying in two tensors on disk.
            parts=layout.parts if on_disk[name][0].part is None else 2,
            transposed=layout.transposed,
            interleaved=layout.interleaved,
        )
        entries.append(entry)
    return entries


def warn_if_unlike_converted(plan: Plan, format: Format | None) -> None:
    """Warn where `convert`, given the same format, would by default write another model."""
    quantizes_linears = any(entry.scheme and entry.role is Role.LINEAR for entry in plan.entries)
    if plan.model_type == "gpt_oss" and format == "mxfp4" and quantizes_linears:
        warnings.warn(
            "In mxfp4, `plan` and `Engine` quantize gpt_oss's attention, while `convert` keeps it, "
            "as the mxfp4 dialect holds only experts. For the same model everywhere, give "
            "keep=['self_attn'] (--keep self_attn).",
            stacklevel=1,
        )
