"""The planner, which decides once what is quantized."""

import warnings
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from lowroll.errors import LowrollError
from lowroll.formats import activations_for, scheme_for
from lowroll.planning.fusion import group_of
from lowroll.planning.keep import kept_by
from lowroll.planning.names import disk_pieces
from lowroll.planning.plan_file import Format, PrecisionMap, resolve_format
from lowroll.planning.plans import Entry, Plan, Role
from lowroll.planning.precision import Precision
from lowroll.planning.roles import Use, tensor_uses
from lowroll.utils.isolation import isolated

MAX_EXPERT_MATRICES = 2**19
_UNQUANTIZED = Precision()


def warn_if_unlike_converted(result: Plan, format: Format | None) -> None:
    """Warn where `convert`, given the same format, would by default write another model."""
    linear = (entry for entry in result.entries if entry.role is Role.LINEAR)
    if (result.model_type, format) == ("gpt_oss", "mxfp4") and any(e.scheme for e in linear):
        warnings.warn(
            "In mxfp4, `plan` and `Engine` quantize gpt_oss's attention, while `convert` keeps it, "
            "as the mxfp4 dialect holds only experts. For the same model everywhere, give "
            "keep=['self_attn'] (--keep self_attn).",
            stacklevel=1,
        )


@isolated()
def make_plan(model: PreTrainedModel, precision: Precision = _UNQUANTIZED) -> Plan:
    """Plan a transformers model on the meta device. By default nothing is quantized."""
    format = resolve_format(precision.format)
    if isinstance(format, PrecisionMap):
        if precision.activations or precision.selects_tensors:
            raise LowrollError(
                f"{format.source} settles what is kept and how activations are rounded, so give "
                "neither beside it."
            )
        return _checked(format.applied(make_plan(model), model.config.name_or_path))
    scheme = scheme_for(format)
    activations = activations_for(scheme, precision.activations)
    quantize_router = precision.quantize_router
    uses = tensor_uses(model)
    if quantize_router and not (scheme and any(u.role is Role.ROUTER for u in uses.values())):
        raise LowrollError(
            "Quantizing the router needs a quantized format and an MoE model, not "
            f"{format} and {model.config.model_type}."
        )
    _check_expert_count(uses)
    names = _names(model)
    tensors = {first: tensor for tensor, (first, *_) in names.items()}
    pieces = disk_pieces(model, tensors, uses)

    sizes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    entries = []
    for name, tensor in tensors.items():
        role, layout = uses[tensor].role, uses[tensor].layout
        chosen, reason = None, role.value
        if role in (Role.LINEAR, Role.EXPERTS):
            chosen, reason = scheme, reason if scheme else f"the format is {format}"
        elif role is Role.ROUTER and quantize_router:
            chosen, reason = scheme, "router, quantized on request"
        entries.append(
            Entry(
                name=name,
                shape=sizes[name],
                dtype=tensor.dtype,
                role=role,
                scheme=chosen,
                reason=reason,
                pieces=pieces[name],
                group=group_of(name, sizes) if role is Role.LINEAR else name,
                activations=activations if chosen else "none",
                tied=tuple(names[tensor][1:]),
                # A linear layer shows that it is fused by lying in two tensors on disk.
                parts=layout.parts if pieces[name][0].part is None else 2,
                transposed=layout.transposed,
                interleaved=layout.interleaved,
            )
        )

    kept = kept_by(precision.keep, entries)
    for index, entry in enumerate(entries):
        if entry.scheme and entry.name in kept:
            reason = f"matches the keep pattern {kept[entry.name]!r}"
            entries[index] = replace(entry, scheme=None, activations="none", reason=reason)
    return _checked(Plan(model.config.model_type, format, tuple(entries)))


def _checked(result: Plan) -> Plan:
    for entry in result.entries:
        if entry.scheme:
            entry.scheme.check_width(entry.part_shape[2], entry.pieces[0].name)
    if mixed := sorted(result.quantized.keys() & result.kept.keys()):
        raise LowrollError(
            f"Only part of {mixed[0]} would be quantized, but it is one tensor on disk. Keep all "
            f"of it, with the pattern {mixed[0]!r}."
        )
    return result


def _names(model: PreTrainedModel) -> dict[Tensor, list[str]]:
    """Each tensor's names. Where it has several, the first is the one that is saved."""
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(name)
    copies = model.all_tied_weights_keys
    return {tensor: sorted(each, key=lambda name: name in copies) for tensor, each in names.items()}


def _check_expert_count(uses: dict[Tensor, Use]) -> None:
    count = sum(len(t) * use.layout.parts for t, use in uses.items() if use.role is Role.EXPERTS)
    if count > MAX_EXPERT_MATRICES:
        raise LowrollError(
            f"The model has {count:,} expert matrices; the limit is {MAX_EXPERT_MATRICES:,}."
        )
