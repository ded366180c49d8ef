"""`lowroll.plan`: deciding, once, what is quantized."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from lowroll.ambient import isolated
from lowroll.errors import LowrollError, listing
from lowroll.formats import activations_for, scheme_for
from lowroll.planning import shapes
from lowroll.planning.choices import Choices, Format, resolved
from lowroll.planning.fusion import group_of
from lowroll.planning.keep import kept_by
from lowroll.planning.names import disk_pieces
from lowroll.planning.records import Entry, Plan, Role
from lowroll.planning.roles import Use, tensor_uses
from lowroll.planning.source import Model, read_config, skeleton

MAX_EXPERT_MATRICES = 2**19


@isolated()
def plan(
    model: Model,
    format: Format = "fp8_block",
    *,
    activations: str | None = None,
    keep: Iterable[str] | None = None,
    quantize_router: bool = False,
    target: str | None = None,
    tensor_parallel: int = 1,
) -> Plan:
    """Decide which tensors are quantized. No weights are downloaded or loaded.

    Linear layers and experts are quantized. Routers and their biases, shared-expert gates,
    embeddings, the LM head, norms, convolutions and vision towers are kept.

    Args:
        model: a Hub name, a folder or a transformers model.
        format: one of those that `quantize` takes, or `bf16`; or a plan, or its file.
        activations: `none`, `dynamic` or `static`; see `Engine`.
        keep: more tensors to keep, as patterns that match at dots: `self_attn`, `layers.0`.
        quantize_router: quantize the routers' matrices too. This is for comparison only.
        target: `vllm`, `sglang` or `transformers`: refuse shapes that it refuses or misreads.
        tensor_parallel: refuse shapes that do not split over this many ranks of the target or,
            without one, of both servers. Neither argument changes any decision.
    """
    format = resolved(format)
    shapes.check_deployment(target, tensor_parallel)
    config = read_config(model)
    result = plan_skeleton(
        skeleton(config),
        format,
        activations=activations,
        keep=keep,
        quantize_router=quantize_router,
    )
    if targets := shapes.required_targets(target, tensor_parallel):
        _check_shapes(result, config, targets, tensor_parallel)
    warn_if_unlike_converted(result, format)
    return result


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
def plan_skeleton(
    model: PreTrainedModel,
    format: Format,
    *,
    activations: str | None = None,
    keep: Iterable[str] | None = None,
    quantize_router: bool = False,
) -> Plan:
    """The plan for a stock model on the meta device."""
    if isinstance(format := resolved(format), Choices):
        if activations or keep or quantize_router:
            raise LowrollError(
                f"{format.source} settles what is kept and how activations are rounded, so give "
                "neither beside it."
            )
        return _checked(format.applied(plan_skeleton(model, "bf16"), model.config.name_or_path))
    scheme = scheme_for(format)
    activations, uses = activations_for(scheme, activations), tensor_uses(model)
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

    kept = kept_by(keep, entries)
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


def _check_shapes(
    plan: Plan, config: PreTrainedConfig, targets: tuple[str, ...], ranks: int
) -> None:
    if found := shapes.misfits(plan, config, targets, ranks):
        lines = "".join(f"- {listing(m.modules, 1)}: {m.cause} {m.remedy}\n" for m in found)
        working = shapes.counts(shapes.working_ranks(plan, config, targets))
        raise LowrollError(
            f"This {plan.model_type} model in {plan.format} would not load as it should.\n{lines}"
            f"Rank counts that work for the whole model: {working}."
        )
