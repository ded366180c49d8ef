"""What a conversion is to write. Whatever no reader could load is refused here, before any work."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from lowroll.checkpoint.dialects import DIALECTS, Dialect, Rule, compressed_tensors, mxfp4
from lowroll.checkpoint.dialects.declaration import named
from lowroll.checkpoint.writer.ignore_list import names_of
from lowroll.errors import LowrollError, check_choice, short_list
from lowroll.formats import Scheme, activations_for, scheme_for
from lowroll.planning import Plan, Precision, Role, make_plan, resolve_format
from lowroll.planning.modules import served_modules
from lowroll.planning.planner import warn_if_unlike_converted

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
class OutputSpec:
    """A `bf16` checkpoint has neither dialect nor rule. A mix of formats has a rule for each."""

    plan: Plan
    dialect: Dialect | None
    rules: tuple[Rule, ...]
    kv_format: str

    @property
    def activations(self) -> str:
        return "+".join(sorted({rule.activations for rule in self.rules})) or "none"

    def declare(self, ignore: list[str]) -> dict[str, Any]:
        """Its `quantization_config`; empty for `bf16`."""
        if self.dialect is None:
            return {}
        each = [self.dialect.declare(rule, ignore, self.kv_format) for rule in self.rules]
        return compressed_tensors.mixed(each) if len(each) > 1 else each[0]


def output_spec(model: PreTrainedModel, precision: Precision, dialect: str | None) -> OutputSpec:
    """Decide what is written for a model on the meta device, by default in the usual dialect."""
    kv_format = precision.kv_format
    check_choice("kv_format", kv_format, ("bf16", "fp8"))
    if dialect is not None:
        check_choice("dialect", dialect, DIALECTS)
        # Before any shape is judged, as the format may be what has to change.
        if isinstance(name := resolve_format(precision.format), str) and (
            scheme := scheme_for(name)
        ):
            inputs = activations_for(scheme, precision.activations)
            _check_dialect(DIALECTS[dialect], scheme.name, inputs, kv_format)
    plan = make_plan(model, precision)
    if plan.format == "bf16":
        if dialect or kv_format != "bf16":
            what = f"the {dialect} dialect" if dialect else "scales for an FP8 KV cache"
            raise LowrollError(f"A bf16 checkpoint is not quantized, so it cannot have {what}.")
        return OutputSpec(plan, None, (), kv_format)

    _check_something(plan)
    rules, is_gpt_oss = _rules(plan), model.config.model_type == "gpt_oss"
    if len(rules) > 1 and dialect not in (None, compressed_tensors.NAME):
        raise LowrollError(f"A mix of formats is written as compressed-tensors, not {dialect}.")
    if len(rules) > 1:
        dialect = compressed_tensors.NAME
    elif dialect is None:
        own = rules[0].scheme.name
        dialect = mxfp4.NAME if is_gpt_oss and own == "mxfp4" else _DEFAULT_DIALECTS[own]
    chosen = DIALECTS[dialect]
    if chosen is mxfp4 and not is_gpt_oss:
        raise LowrollError(
            f"Readers take the mxfp4 dialect only for gpt_oss, not {model.config.model_type}. "
            "For the mxfp4 format, use --dialect compressed-tensors."
        )
    for rule in rules:
        _check_dialect(chosen, rule.scheme.name, rule.activations, kv_format)
    if chosen is mxfp4:
        warn_if_unlike_converted(plan, plan.format)
        plan = _experts_only(plan)
    _check_plan(plan)
    return OutputSpec(plan, chosen, rules, kv_format)


def _rules(plan: Plan) -> tuple[Rule, ...]:
    """If there are several, each lists its modules by all of their names."""
    names: dict[tuple[Scheme, str], list[str]] = {}
    for entry in plan.entries:
        if entry.scheme:
            key = named(entry.scheme.name), entry.activations
            names.setdefault(key, []).extend(names_of(entry))
    if len(names) == 1:
        return (Rule(*next(iter(names))),)
    return tuple(Rule(*key, tuple(dict.fromkeys(own))) for key, own in names.items())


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


def _check_something(plan: Plan) -> None:
    if not plan.quantized:
        raise LowrollError(f"Nothing is left to quantize to {plan.format}; use --format bf16.")


def _check_plan(plan: Plan) -> None:
    _check_something(plan)
    for module in served_modules(plan):
        if module.mixed:
            kept = [entry.name for entry in module.entries if not entry.scheme]
            rest = [entry.name for entry in module.entries if entry.scheme]
            if not kept:
                raise LowrollError(f"Servers fuse {short_list(rest)}, so they need one format.")
            raise LowrollError(
                f"Servers fuse {short_list(kept)} with {short_list(rest)}, and cannot load a "
                "checkpoint "
                "that quantizes only some of them. Keep all of them, or none."
            )
    for entry in plan.entries:
        odd = entry.transposed and entry.role is Role.LINEAR
        if entry.scheme and (odd or any(piece.rearranged for piece in entry.pieces)):
            raise LowrollError(
                f"{entry.pieces[0].name} is transposed or rearranged as it is loaded, which no "
                "reader does to its scales. Keep it (--keep)."
            )
