"""Readers that would load a checkpoint wrongly and not fail. docs/checkpoints.md has the table."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from lowroll.checkpoint.dialects import compressed_tensors, fp8, modelopt
from lowroll.checkpoint.writer.encoding import unstacked_modules
from lowroll.checkpoint.writer.spec import OutputSpec
from lowroll.compat.ignore_lists import READERS, misreadings
from lowroll.errors import short_list
from lowroll.formats import E4M3, Scheme
from lowroll.planning import Entry, Role


def caveats(
    target: OutputSpec, hf_model: PreTrainedModel, declared: dict[str, Any]
) -> Iterator[str]:
    """`declared` is the `quantization_config` that is written."""
    if target.dialect is None:
        return
    if fault := next(
        filter(None, (_in_transformers(target, r.scheme) for r in target.rules)), None
    ):
        yield f"Do not load this checkpoint with transformers: it {fault}, and does not fail."
    if target.plan.model_type == "gpt_oss" and unstacked_modules(target.plan, target.dialect):
        yield "vLLM and SGLang load gpt_oss's experts in the mxfp4 dialect, but not in this one."
    for reader in READERS:
        found = misreadings(reader, target.dialect.NAME, declared, hf_model, target.plan)
        if modules := [each.module or str(each.entry) for each in found]:
            yield f"No ignore list can tell {reader} the truth about {short_list(modules)}."


def _in_transformers(target: OutputSpec, scheme: Scheme) -> str | None:
    dialect = target.dialect
    quantized = [e for e in target.plan.entries if e.scheme and e.scheme.decodes_as(scheme)]
    has_experts = any(entry.role is Role.EXPERTS for entry in quantized)
    if dialect is modelopt:
        return "takes the codes for the weights" if scheme.element is E4M3 else None
    if unstacked_modules(target.plan, dialect):
        return f"has no names for quantized {target.plan.model_type} experts, makes random ones"
    if dialect is fp8 and scheme.has_overall_scale:
        return "drops this dialect's scales for whole tensors"
    if dialect is fp8 and (entry := next(filter(_misblocked, quantized), None)):
        return f"puts the edges of the blocks of {entry.pieces[0].name} in the wrong place"
    if dialect is compressed_tensors and scheme.has_global_scale and has_experts:
        return "drops the experts' global scales"
    return None


def _misblocked(entry: Entry) -> bool:
    """transformers divides a side evenly among its blocks, and fails only if that is impossible."""
    assert entry.scheme
    shape = entry.part_shape[1:]
    sides = zip(shape, entry.scheme.block_of(shape), entry.scheme.grid_shape(shape), strict=True)
    return any(count > 1 and size % side and size % count == 0 for size, side, count in sides)
