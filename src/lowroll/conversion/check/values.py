"""Checks of the values that need no source: codes, scales and the routing bias."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from lowroll.checkpoint import StoredWeight, TensorHeader, WeightStorage
from lowroll.checkpoint.decoding import read_scale
from lowroll.checkpoint.dialects import compressed_tensors, modelopt
from lowroll.checkpoint.inventory import parents_on_disk
from lowroll.conversion.check import issues
from lowroll.conversion.check.checked import CheckedCheckpoint, without_opaque_mapping
from lowroll.conversion.check.issues import Issue, IssueType
from lowroll.errors import LowrollError
from lowroll.planning import Role


def check_values(ckpt: CheckedCheckpoint, weight: StoredWeight) -> Iterator[Issue]:
    """Find invalid values in a weight whose headers are valid. Without any, it can be decoded."""
    tensor = ckpt.tensors.read(weight.header.name)
    if not weight.quantized:
        is_wide_float = tensor.is_floating_point() and tensor.itemsize > 1
        # Unlike isfinite, aminmax makes no copy.
        if is_wide_float and tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            yield issues.NON_FINITE_WEIGHT.at(weight.name)
        return

    assert weight.rule
    assert weight.scale
    yield from _check_stored_shape(ckpt, weight)
    if weight.has_static_inputs:
        yield from _check_scales(ckpt, [weight.input_scale])
    found = list(_check_scales(ckpt, [weight.global_scale]))
    if weight.rule.scheme.element.holds_nan(tensor.view(torch.uint8)):
        found.append(issues.NAN_CODES.at(weight.header.name))
    if WeightStorage.of(weight).exceeds_its_bits(tensor):
        detail = f"{weight.header.name} holds codes that do not fit 4 bits."
        found.append(issues.CONTRADICTION.at(weight.name, detail))
    yield from found
    if not found:
        try:
            for _ in ckpt.matrices(weight):
                pass
        except LowrollError as error:  # only the block scales are left to be at fault
            yield issues.BAD_SCALE.at(weight.scale.name, str(error))


def _check_stored_shape(ckpt: CheckedCheckpoint, weight: StoredWeight) -> Iterator[Issue]:
    """Find a `weight_shape` that is absent or wrong. compressed-tensors unpacks by it."""
    storage = WeightStorage.of(without_opaque_mapping(weight))
    if not storage.in_words or storage.stack:
        return
    name = weight.module + compressed_tensors.SHAPE_SUFFIX
    header = ckpt.tensors.headers.get(name)
    found = ckpt.tensors.read(name).tolist() if header and header.shape == (2,) else header
    if found != list(storage.shape):
        detail = f"{name} is {found or 'missing'}, but the weight is {list(storage.shape)}."
        yield issues.CONTRADICTION.at(name, detail)


def _check_scales(ckpt: CheckedCheckpoint, scales: list[TensorHeader | None]) -> Iterator[Issue]:
    for header in filter(None, scales):
        try:
            read_scale(ckpt.tensors, header)
        except LowrollError as error:
            yield issues.BAD_SCALE.at(header.name, str(error))


def check_bias(ckpt: CheckedCheckpoint, weight: StoredWeight) -> Iterator[Issue]:
    """Find whether a weight is a routing bias that was rounded, as far as it shows by itself."""
    if weight.mapping is None or weight.quantized or weight.role is not Role.ROUTER_BIAS:
        return
    # A `bias` in memory is a term of the logits, as in gpt-oss, and has the weights' dtype.
    if weight.mapping.entry.name.endswith(".bias"):
        return
    bias = ckpt.tensors.read(weight.name)
    if bias.itemsize < 4:
        yield issues.ROUNDED_BIAS.at(weight.name, f"{weight.name} is {weight.codes}.")
    elif bias.any() and torch.equal(bias, bias.bfloat16().to(bias.dtype)):
        yield issues.MAYBE_ROUNDED_BIAS.at(weight.name)


def check_kv_scales(ckpt: CheckedCheckpoint) -> Iterator[Issue]:
    """Find KV scales that are invalid, or that the config calls for and the files lack."""
    stored = ckpt.inventory.kv_scales
    for pair in stored.values():
        yield from _check_scales(ckpt, pair)
    if ckpt.quant_config is None or ckpt.quant_config.kv_format != "fp8":
        return
    if not stored and ckpt.dialect == modelopt.NAME:
        yield issues.UNCALIBRATED_KV.at(str(ckpt.quant_config.path))
        return
    on_disk = parents_on_disk(ckpt.bf16_plan)
    # A layer that shares another's keys has no `k_proj`, but servers read its scales too.
    names = {entry.name for entry in ckpt.bf16_plan.entries}
    marks = {"k_proj"}, {"q_proj", "q_norm"}
    attention = [
        m for m in on_disk if any({f"{m}.{x}.weight" for x in xs} <= names for xs in marks)
    ]
    for module in dict.fromkeys([*attention, *stored]):
        sides = zip(("key", "value"), stored.get(module, [None, None]), strict=True)
        if missing := " or ".join(side for side, header in sides if header is None):
            detail = f"{on_disk[module]} has no {missing} scale for the FP8 KV cache."
            yield issues.MISSING_SCALE.at(on_disk[module], detail)


def check_fused_scales(
    ckpt: CheckedCheckpoint, valid_weights: Iterable[StoredWeight], target: str | None
) -> Iterator[Issue]:
    """Find unequal overall scales among q, k and v, or between an expert's gate and up.

    transformers fuses nothing. ModelOpt gives each FP8 matrix a scale of its own on purpose, so
    without a target that is only noted.
    """
    usual = issues.UNEQUAL_TENSOR_SCALES if ckpt.dialect == modelopt.NAME and not target else None
    first_seen: dict[tuple[IssueType, str, int], tuple[float, str]] = {}
    for weight in map(without_opaque_mapping, valid_weights):
        if not (weight.quantized and weight.mapping):
            continue
        storage = WeightStorage.of(weight)
        for issue_type, header in (
            (issues.UNEQUAL_GLOBAL_SCALES, weight.global_scale),
            (issues.UNEQUAL_TENSOR_SCALES, weight.scale if storage.scheme.is_per_tensor else None),
            (issues.UNEQUAL_INPUT_SCALES, weight.input_scale if weight.has_static_inputs else None),
        ):
            if header is None:
                continue
            scales = ckpt.tensors.read(header.name).float()
            for expert, scale in storage.overall_by_expert(scales, weight.mapping.experts):
                key = issue_type, weight.mapping.entry.group, expert
                first, first_name = first_seen.setdefault(key, (scale, header.name))
                if scale != first:
                    other = "its gate's" if first_name == header.name else first_name
                    detail = f"{header.name} is {scale:.8g}, but {other} is {first:.8g}."
                    fails = target != "transformers" and issue_type is not usual
                    yield replace(issue_type, fails=fails).at(header.name, detail)
