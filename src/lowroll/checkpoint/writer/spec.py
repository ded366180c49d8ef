"""The spec of a conversion's output. What no target could load is refused before any work."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from lowroll.checkpoint.dialects import DIALECTS, compressed_tensors, mxfp4
from lowroll.checkpoint.dialects.base import SCHEMES, Dialect, QuantRule
from lowroll.checkpoint.writer.ignore_list import module_names
from lowroll.errors import LowrollError, check_choice, short_list
from lowroll.formats import Scheme, activations_for, scheme_for
from lowroll.planning import Plan, Precision, Role, make_plan, resolve_format
from lowroll.planning.head import check_head_is_kept
from lowroll.planning.modules import served_modules
from lowroll.planning.planner import warn_if_unlike_converted

# For each format, the dialect that the most targets load correctly.
_DEFAULT_DIALECTS = {
    "fp8_block": "fp8",
    "fp8_block_ue8m0": "fp8",
    "fp8_tensor": "compressed-tensors",
    "fp8_channel": "compressed-tensors",
    "nvfp4": "modelopt",
    "mxfp4": "compressed-tensors",
    "mxfp8": "modelopt",
    "int8": "compressed-tensors",
    "int8_channel": "compressed-tensors",
    "int4": "compressed-tensors",
}


@dataclass(frozen=True)
class OutputSpec:
    """The plan, dialect and KV format of a checkpoint that is to be written.

    A `bf16` checkpoint has neither a dialect nor a rule. A mix of formats has a rule for each.
    """

    plan: Plan
    dialect: Dialect | None = None
    rules: tuple[QuantRule, ...] = ()
    kv_format: str = "bf16"

    @property
    def activations(self) -> str:
        """The rules' activations, joined by `+` if they differ."""
        return "+".join(sorted({rule.activations for rule in self.rules})) or "none"

    @property
    def needs_scales(self) -> bool:
        """Whether the output holds calibrated scales, for inputs or for the KV cache."""
        return "static" in self.activations or self.kv_format == "fp8"

    def quantization_config(self, ignore: list[str]) -> dict[str, Any]:
        """Build the `quantization_config`, which is empty for `bf16`."""
        if self.dialect is None:
            return {}
        configs = [self.dialect.serialize(rule, ignore, self.kv_format) for rule in self.rules]
        return compressed_tensors.merge_configs(configs) if len(configs) > 1 else configs[0]


def output_spec(hf_model: PreTrainedModel, precision: Precision, dialect: str | None) -> OutputSpec:
    """Decide what is written for a model on the meta device, by default in the usual dialect."""
    kv_format = precision.kv_format
    check_choice("kv_format", kv_format, ("bf16", "fp8"))
    if dialect is not None:
        check_choice("dialect", dialect, DIALECTS)
        # This comes before any shape is checked, as the format may be what has to change.
        format = resolve_format(precision.format)
        if isinstance(format, str) and (scheme := scheme_for(format)):
            activations = activations_for(scheme, precision.activations)
            _check_dialect(DIALECTS[dialect], scheme.name, activations, kv_format)
    plan = make_plan(hf_model, precision)
    check_head_is_kept(plan)
    if plan.format == "bf16":
        if dialect or kv_format != "bf16":
            what = f"the {dialect} dialect" if dialect else "scales for an FP8 KV cache"
            raise LowrollError(f"A bf16 checkpoint is not quantized, so it cannot have {what}.")
        return OutputSpec(plan)

    _check_not_empty(plan)
    rules = _rules_of(plan)
    chosen = _choose_dialect(dialect, rules, hf_model.config.model_type)
    for rule in rules:
        _check_dialect(chosen, rule.scheme.name, rule.activations, kv_format)
    if chosen is mxfp4:
        warn_if_unlike_converted(plan, plan.format)
        plan = _experts_only(plan)
    _check_loadable(plan)
    return OutputSpec(plan, chosen, rules, kv_format)


def _choose_dialect(name: str | None, rules: tuple[QuantRule, ...], model_type: str) -> Dialect:
    """Return the named dialect if it suits the model, or without a name the usual one."""
    if len(rules) > 1:
        if name not in (None, compressed_tensors.NAME):
            raise LowrollError(f"A mix of formats is written as compressed-tensors, not {name}.")
        return compressed_tensors
    if name == mxfp4.NAME and model_type != "gpt_oss":
        raise LowrollError(
            f"Readers take the mxfp4 dialect only for gpt_oss, not {model_type}. "
            "For the mxfp4 format, use --dialect compressed-tensors."
        )
    format = rules[0].scheme.name
    is_native = model_type == "gpt_oss" and format == "mxfp4"
    return DIALECTS[name or (mxfp4.NAME if is_native else _DEFAULT_DIALECTS[format])]


def _rules_of(plan: Plan) -> tuple[QuantRule, ...]:
    """Make a rule for each precision. Where there are several, each names all of its modules."""
    targets: dict[tuple[Scheme, str], list[str]] = {}
    for entry in plan.entries:
        if entry.scheme:
            # A checkpoint's own plan may have other blocks or groups than its format has.
            usual = SCHEMES[entry.scheme.name]
            key = usual if usual.decodes_as(entry.scheme) else entry.scheme, entry.activations
            targets.setdefault(key, []).extend(module_names(entry))
    if len(targets) == 1:
        return (QuantRule(*next(iter(targets))),)
    return tuple(QuantRule(*key, tuple(dict.fromkeys(names))) for key, names in targets.items())


def _check_dialect(dialect: Dialect, format: str, activations: str, kv_format: str) -> None:
    """Refuse a precision that the dialect cannot declare, and name the dialects that can."""
    if format not in dialect.WRITES:
        others = [d.NAME for d in DIALECTS.values() if format in d.WRITES]
        raise LowrollError(
            f"The {dialect.NAME} dialect holds {', '.join(dialect.WRITES)}, not {format}. "
            f"Use --dialect {' or '.join(others)}."
        )
    if activations == "int8" and activations not in dialect.WRITES[format]:
        raise LowrollError(
            f"No server runs {format} with activations 'int8', so no checkpoint declares that. "
            "Convert with --activations none, and give --activations int8 to lowroll's engine."
        )
    if activations not in dialect.WRITES[format]:
        others = [d.NAME for d in DIALECTS.values() if activations in d.WRITES.get(format, ())]
        raise LowrollError(
            f"The {dialect.NAME} dialect cannot declare {format} with activations {activations!r}. "
            f"Use --activations {' or '.join(dialect.WRITES[format])}"
            + (f", or --dialect {' or '.join(others)}." if others else ".")
        )
    if kv_format == "fp8" and not dialect.KV_SUFFIXES:
        raise LowrollError(f"The {dialect.NAME} dialect has no place for the KV cache's scales.")


def _experts_only(plan: Plan) -> Plan:
    """Leave the linear layers unquantized, as the mxfp4 dialect cannot hold them."""
    reason = "the mxfp4 dialect quantizes only experts"
    entries = (
        replace(entry, scheme=None, reason=reason) if entry.role is Role.LINEAR else entry
        for entry in plan.entries
    )
    return replace(plan, entries=tuple(entries))


def _check_not_empty(plan: Plan) -> None:
    if not plan.quantized:
        raise LowrollError(f"Nothing is left to quantize to {plan.format}; use --format bf16.")


def _check_loadable(plan: Plan) -> None:
    """Refuse a plan whose checkpoint no server could load, whatever the dialect."""
    _check_not_empty(plan)
    for module in served_modules(plan):
        if module.mixed:
            kept = [entry.name for entry in module.entries if not entry.scheme]
            quantized = [entry.name for entry in module.entries if entry.scheme]
            if not kept:
                raise LowrollError(
                    f"Servers fuse {short_list(quantized)}, so they need one format."
                )
            raise LowrollError(
                f"Servers fuse {short_list(kept)} with {short_list(quantized)}, and cannot load "
                "a checkpoint that quantizes only some of them. Keep all of them, or none."
            )
    for entry in plan.entries:
        is_transposed = entry.transposed and entry.role is Role.LINEAR
        if entry.scheme and (is_transposed or any(piece.rearranged for piece in entry.pieces)):
            raise LowrollError(
                f"{entry.pieces[0].name} is transposed or rearranged as it is loaded, which no "
                "reader does to its scales. Keep it (--keep)."
            )
        if entry.scheme and compressed_tensors.packs_integers(entry.scheme, entry.activations):
            width, per_word = entry.part_shape[2], 32 // entry.scheme.bits
            if width % per_word:
                raise LowrollError(
                    f"The codes of {entry.pieces[0].name} are stored {per_word} in an int32, but "
                    f"its width is {width}. Keep it (--keep)."
                )
