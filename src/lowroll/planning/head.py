"""Holding the LM head in INT8, whatever the format of the rest of the model."""

from dataclasses import replace

from lowroll.errors import LowrollError
from lowroll.planning.plans import HEAD_SCHEME, HEAD_SUFFIX, Entry, Plan, Role


def head_name(head: Entry) -> str:
    """Return the head's own name in memory. Its entry has the embedding's if the two are tied."""
    return head.name if head.role is Role.HEAD else head.tied[-1]


def with_int8_head(plan: Plan, activations: str = "dynamic") -> Plan:
    """Quantize a plan's LM head. An embedding that is tied to it shares its codes."""
    if (head := plan.head) is None:
        raise LowrollError(f"This {plan.model_type} model has no LM head to quantize.")
    assert HEAD_SCHEME
    width, group = head.shape[-1], HEAD_SCHEME.block_of(head.shape)[1]
    if width % group:
        raise LowrollError(
            f"Cannot hold the LM head in INT8: its width, {width}, is not a multiple of {group}. "
            "Leave out quantize_head (--quantize-head)."
        )
    job = "LM head" if head.role is Role.HEAD else "LM head and embedding"
    reason = f"{job}, quantized on request"
    quantized = replace(head, scheme=HEAD_SCHEME, activations=activations, reason=reason)
    entries = tuple(quantized if entry is head else entry for entry in plan.entries)
    return Plan(plan.model_type, plan.format.removesuffix(HEAD_SUFFIX) + HEAD_SUFFIX, entries)


def check_head_is_kept(plan: Plan) -> None:
    """Refuse an INT8 head in a plan that is for a checkpoint, or for another program."""
    if plan.int8_head:
        raise LowrollError(
            "This plan holds the LM head in INT8, which is only for lowroll's own engine, not for "
            "checkpoints or other servers. Plan without quantize_head (--quantize-head)."
        )
