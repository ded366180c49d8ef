"""The faults of other programs' loaders: sound weights that they fail on, or silently misread.

`check` reports them, and `convert` warns of the silent ones. docs/checkpoints.md has the table.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lowroll.compat.schemes import missing_scheme
from lowroll.planning import Role
from lowroll.planning.modules import is_never_quantized, module_of

if TYPE_CHECKING:  # `plan` needs only `partial_blocks`, and should not wait for these.
    from lowroll.checkpoint.dialects.base import QuantConfig, QuantRule
    from lowroll.checkpoint.inventory import StoredWeight
    from lowroll.weights.mapping import WeightMapping


@dataclass(frozen=True)
class LoaderFault:
    """A way in which a loader goes wrong on a quantized weight.

    Attributes:
        cause: what `check` reports. It is empty where the rules for shapes report the fault.
        remedy: what `check` advises.
        warning: what `convert` says when it writes such a weight; empty if it says nothing.
        drops_weight: whether the weight is not loaded at all. `convert` warns of that first.
    """

    cause: str
    remedy: str = "Load the output of `lowroll convert --format bf16` instead."
    warning: str = ""
    drops_weight: bool = False


def reported_fault(
    target: str, config: "QuantConfig", model_type: str, weight: "StoredWeight"
) -> LoaderFault | None:
    """Find the fault that `check` reports for one of a checkpoint's quantized weights."""
    if weight.mapping is None or weight.rule is None:
        return None
    codes, scale = (header.name if header else "" for header in (weight.codes, weight.scale))
    faults = loader_faults(
        target,
        config.dialect,
        model_type,
        weight.mapping,
        weight.rule,
        (codes, scale),
        config.rules,
    )
    return next((fault for fault in faults if fault.cause), None)


def loader_faults(
    target: str,
    dialect: str,
    model_type: str,
    mapping: "WeightMapping",
    rule: "QuantRule",
    names: tuple[str, str],
    all_rules: Sequence["QuantRule"],
) -> Iterator[LoaderFault]:
    """Yield each fault of a target's loader on a quantized tensor.

    `names` are those of its codes and its scale, or only their suffixes. `all_rules` are the whole
    checkpoint's.
    """
    codes_name, scale_name = names
    entry = mapping.entry
    scheme = rule.scheme
    has_plain_integers = scheme.is_integer and not codes_name.endswith(".weight_packed")
    if entry.role is Role.EXPERTS and dialect == "compressed-tensors" and len(all_rules) > 1:
        yield from _experts_in_a_mix(target, rule, all_rules)
    if target != "transformers":
        if gap := missing_scheme(target, dialect, entry.role, scheme.name, rule.activations):
            yield LoaderFault(gap.cause, gap.remedy)
        if has_plain_integers and scheme.is_grouped and (target == "sglang" or scheme.is_int8):
            yield LoaderFault(
                f"This server loads groups of {scheme.name} only if they are packed.",
                f"Convert with --format {scheme.name}, which packs them.",
            )
        yield from _unquantized_in_server(target, dialect, model_type, mapping, rule)
        if mapping.tensor.name.endswith(("moe.input_linear.weight", "moe.output_linear.weight")):
            yield LoaderFault(
                "vLLM and SGLang know no name for the scales of Granite's stacked experts.",
                "Convert again with lowroll, which stores each expert by itself.",
            )
        if model_type == "gpt_oss" and mapping.tensor.expert is not None:
            yield LoaderFault(
                "vLLM and SGLang know no names for gpt-oss's experts one by one.",
                "Convert with --format mxfp4 --dialect mxfp4.",
                "vLLM and SGLang load gpt_oss's experts in the mxfp4 dialect, but not in this one.",
            )
        return

    if dialect == "modelopt":
        yield LoaderFault(
            "transformers has no loader for modelopt: it fails, or takes codes for weights.",
            warning=_silently("takes the codes for the weights") if scheme.is_fp8 else "",
        )
        return
    if dialect == "fp8" and scale_name.endswith(".weight_scale"):
        yield LoaderFault(
            "transformers drops scales named weight_scale, and loads the bare codes.",
            warning=_silently("drops this dialect's scales for whole tensors"),
        )
    is_experts = entry.role is Role.EXPERTS and dialect != "mxfp4"
    if is_experts and (mapping.is_stack or entry.pieces[0].expert is None):
        effect = f"has no names for quantized {model_type} experts, makes random ones"
        yield LoaderFault(
            "transformers dequantizes experts only if they are stored one by one, in a model that "
            "it saves that way itself. Others it may silently load unscaled, or leave random.",
            warning="" if mapping.is_stack else _silently(effect),
            drops_weight=True,
        )
    if is_experts and dialect == "compressed-tensors":
        if scheme.has_global_scale:
            yield LoaderFault(
                "transformers silently leaves out the global scale of NVFP4 experts.",
                warning=_silently("drops the experts' global scales"),
            )
        if has_plain_integers:
            yield LoaderFault(
                "transformers loads integer experts only if they are packed.",
                "Convert with --activations none, which packs them.",
            )
        if format := {"fp8_block": "block FP8", "mxfp8": "MXFP8"}.get(scheme.name):
            yield LoaderFault(
                f"transformers fails to load experts in {format} from compressed-tensors.",
                "Convert with --dialect fp8.",
            )
    if dialect == "fp8" and entry.is_matrix:
        shape = entry.part_shape[1:]
        if not all(partial_blocks(zip(shape, scheme.block_of(shape), strict=True)).values()):
            effect = f"puts the edges of the blocks of {entry.pieces[0].name} in the wrong place"
            yield LoaderFault("", warning=_silently(effect))


def _experts_in_a_mix(
    target: str, rule: "QuantRule", all_rules: Sequence["QuantRule"]
) -> Iterator[LoaderFault]:
    """Yield a fault if a target takes some other config group's word for how experts are stored."""
    from lowroll.checkpoint.dialects.compressed_tensors import packs_integers, storage_format

    if target == "sglang" and packs_integers(rule.scheme, rule.activations):
        if any(storage_format(other) != storage_format(rule) for other in all_rules):
            yield LoaderFault(
                "SGLang loads experts in packed integers only if all else is packed integers too.",
                "Use int4 or int8 for the other layers, or keep them.",
            )
    elif target == "transformers":
        used = min(all_rules, key=_rank_for_experts)
        is_same_grid = used.scheme.is_fp8 or used.scheme.block == rule.scheme.block
        is_same_type = used.scheme.element is rule.scheme.element
        if not (is_same_grid and is_same_type and storage_format(used) == storage_format(rule)):
            yield LoaderFault(
                f"transformers decodes all experts by one config group, here {used.scheme.name}'s.",
                warning="Do not load this checkpoint with transformers: it decodes experts in "
                f"{rule.scheme.name} as {used.scheme.name}, and may not fail.",
            )


def _rank_for_experts(rule: "QuantRule") -> int:
    """Rank a rule as transformers does for experts: a pattern for them, then names, then others."""
    patterns = [target for target in rule.targets if target.startswith("re:")]
    if any("experts" in pattern for pattern in patterns):
        return 0
    return 1 if len(patterns) < len(rule.targets) else 2


def _unquantized_in_server(
    target: str, dialect: str, model_type: str, mapping: "WeightMapping", rule: "QuantRule"
) -> Iterator[LoaderFault]:
    """Yield a fault if a server builds this quantized tensor's layer unquantized in any case."""
    module = module_of(mapping.tensor.name)
    # Both servers dequantize an indexer's keys from FP8. SGLang's Qwen3-Next hard-codes an export.
    is_indexer_keys = module.endswith(".indexer.wk") and not rule.scheme.is_fp8
    is_next = (target, model_type, dialect) == ("sglang", "qwen3_next", "modelopt")
    is_next_qkv = is_next and rule.scheme.is_fp4 and module.endswith(("q_proj", "k_proj", "v_proj"))
    if is_indexer_keys or is_next_qkv or is_never_quantized(module):
        name = ".".join(module.split(".")[-2:])
        yield LoaderFault(
            f"{'SGLang holds' if is_next_qkv else 'vLLM and SGLang hold'} {name} unquantized, "
            f"and cannot load it in {rule.scheme.name}.",
            f"Convert with --keep {name}.",
        )


def _silently(effect: str) -> str:
    return f"Do not load this checkpoint with transformers: it {effect}, and does not fail."


def partial_blocks(sides: Iterable[tuple[int, int]]) -> dict[tuple[int, int], bool]:
    """Find the pairs (matrix side, block side) that transformers misreads, and whether it raises.

    transformers divides a side evenly among its scales. Where the last block is partial, it fails
    if that is impossible, and otherwise silently moves the blocks' edges.
    """
    return {
        (size, side): size % math.ceil(size / side) != 0
        for size, side in sides
        if size > side and size % side
    }
