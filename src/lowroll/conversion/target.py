"""What a conversion is to write. Whatever no reader could load is refused here, before any work."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from lowroll.checkpoint.dialects import DIALECTS, Dialect, Rule, mxfp4
from lowroll.errors import LowrollError, check_choice, listing
from lowroll.formats import activations_for, format_name, scheme_for
from lowroll.planning import Plan, Role, plan_skeleton
from lowroll.planning.modules import served_modules

# For each format, the dialect that the most readers load correctly.
_DEFAULT_DIALECTS = {
    "fp8_block": "fp8",
    "fp8_block_ue8m0": "fp8",
    "fp8_tensor": "compressed-tensors",
    "fp8_channel": "compressed-tensors",
    "nvfp4": "modelopt",
    "mxfp4": "compressed-tensors",
    "mxfp8": "modelopt",
}


@dataclass(frozen=True)
class Target:
    """A `bf16` checkpoint has neither dialect nor rule."""

    plan: Plan
    dialect: Dialect | None
    rule: Rule | None
    kv_format: str

    @property
    def activations(self) -> str:
        return self.rule.activations if self.rule else "none"

    def declare(self, ignore: list[str]) -> dict[str, Any]:
        """Its `quantization_config`; empty for `bf16`."""
        if self.dialect is None or self.rule is None:
            return {}
        return self.dialect.declare(self.rule, ignore, self.kv_format)


def choose_target(
    model: PreTrainedModel,
    format: str,
    dialect: str | None,
    activations: str | None,
    kv_format: str,
    keep: Iterable[str] | None,
) -> Target:
    """`model` is the stock model on the meta device."""
    format, scheme = format_name(format), scheme_for(format)
    activations = activations_for(scheme, activations)
    check_choice("kv_format", kv_format, ("bf16", "fp8"))
    if dialect is not None:
        check_choice("dialect", dialect, DIALECTS)
    if scheme is None:
        if dialect or kv_format != "bf16":
            what = f"the {dialect} dialect" if dialect else "scales for an FP8 KV cache"
            raise LowrollError(f"A bf16 checkpoint is not quantized, so it cannot have {what}.")
        return Target(plan_skeleton(model, format, keep=keep), None, None, kv_format)

    is_gpt_oss = model.config.model_type == "gpt_oss"
    if dialect is None:
        dialect = mxfp4.NAME if is_gpt_oss and format == "mxfp4" else _DEFAULT_DIALECTS[format]
    chosen = DIALECTS[dialect]
    if chosen is mxfp4 and not is_gpt_oss:
        raise LowrollError(
            f"Readers take the mxfp4 dialect only for gpt_oss, not {model.config.model_type}. "
            "For the mxfp4 format, use --dialect compressed-tensors."
        )
    _check_dialect(chosen, format, activations, kv_format)
    plan = plan_skeleton(model, format, activations=activations, keep=keep)
    plan = _experts_only(plan) if chosen is mxfp4 else plan
    _check_plan(plan)
    return Target(plan, chosen, Rule(scheme, activations), kv_format)


def _check_dialect(dialect: Dialect, format: str, activations: str, kv_format: str) -> None:
    if format not in dialect.WRITES:
        able = [name for name, each in DIALECTS.items() if format in each.WRITES]
        raise LowrollError(
            f"The {dialect.NAME} dialect holds {', '.join(dialect.WRITES)}, not {format}. "
            f"Use --dialect {' or '.join(able)}."
        )
    if activations not in dialect.WRITES[format]:
        able = [n for n, each in DIALECTS.items() if activations in each.WRITES.get(format, ())]
        raise LowrollError(
            f"The {dialect.NAME} dialect cannot declare {format} with activations {activations!r}. "
            f"Use --activations {' or '.join(dialect.WRITES[format])}"
            + (f", or --dialect {' or '.join(able)}." if able else ".")
        )
    if kv_format == "fp8" and not dialect.KV_SUFFIXES:
        raise LowrollError(f"The {dialect.NAME} dialect has no place for the KV cache's scales.")


def _experts_only(plan: Plan) -> Plan:
    reason = "the mxfp4 dialect quantizes only experts"
    entries = (
        replace(entry, scheme=None, reason=reason) if entry.role is Role.LINEAR else entry
        for entry in plan.entries
    )
    return replace(plan, entries=tuple(entries))


def _check_plan(plan: Plan) -> None:
    if not plan.quantized:
        raise LowrollError(f"Nothing is left to quantize to {plan.format}; use --format bf16.")
    for module in served_modules(plan):
        if module.mixed:
            kept = [entry.name for entry in module.entries if not entry.scheme]
            rest = [entry.name for entry in module.entries if entry.scheme]
            raise LowrollError(
                f"Servers fuse {listing(kept)} with {listing(rest)}, and cannot load a checkpoint "
                "that quantizes only some of them. Keep all of them, or none."
            )
    for entry in plan.entries:
        odd = entry.transposed and entry.role is Role.LINEAR
        if entry.scheme and (odd or any(piece.rearranged for piece in entry.pieces)):
            raise LowrollError(
                f"{entry.pieces[0].name} is transposed or rearranged as it is loaded, which no "
                "reader does to its scales. Keep it (--keep)."
            )
