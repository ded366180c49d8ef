"""An audit's figures in plain words, claiming no difference that the intervals do not support."""

from lowroll.analysis.audit import commands
from lowroll.analysis.audit.advice import SEARCH_KL, TIS_KL, handling_for
from lowroll.analysis.audit.results import (
    COMMON_ROLLOUTS,
    TIS_CAP,
    AuditSettings,
    CheckpointResult,
    Speed,
    VariantRatios,
    VariantResult,
)
from lowroll.analysis.statistics import MIN_PROMPTS, Estimate
from lowroll.errors import short_list


def verdict(
    variants: list[VariantResult], comparisons: list[VariantRatios], prompts: int
) -> list[str]:
    """Write a paragraph for each comparison. The first of the variants is BF16."""
    baseline = variants[0]
    by_name = {variant.name: variant for variant in variants}
    lines = [
        f"With no quantization the mismatch is a KL of {baseline.full_kl.value:.2g} a token. "
        "That is the floor."
    ]
    for comparison in comparisons:
        variant = by_name[comparison.variant]
        if comparison.baseline != baseline.name:
            kept = by_name[comparison.baseline]
            describe = _describe_remade if variant.router == "stored" else _describe_router
            lines.append(describe(variant, kept, comparison, prompts))
        elif variant.router != "quantized":
            cost = _describe_cost(variant, baseline)
            lines.append(f"{cost} {_describe_kl(variant, comparison, prompts)}")
            if variant.calibration:
                lines.append(" ".join(variant.calibration))
    if needed := prompts_needed(variants, comparisons, prompts):
        lines.append(_too_few(prompts, needed))
    return lines


def describe_checkpoint(settings: AuditSettings, checkpoint: CheckpointResult) -> list[str]:
    """Say what a checkpoint stores, and what sets it apart from its source other than rounding."""
    lines = [
        f"The checkpoint runs as it is stored: weights in {checkpoint.format}, activations "
        f"{' and '.join(checkpoint.activations)}, and a KV cache in {checkpoint.kv_format}. The "
        f"trainer and bf16 hold {settings.source}."
    ]
    if checkpoint.source_format:
        lines[0] += (
            f" That is stored in {checkpoint.source_format} and was decoded, so its own rounding "
            "is no part of any KL here."
        )
    if checkpoint.changed_weights:
        lines.append(
            "The source has other weights than the checkpoint, beyond rounding, in "
            f"{short_list(checkpoint.changed_weights, 2)}. Either it is another fine-tune or "
            "revision, and the checkpoint's KL is not that of its format; or a method such as AWQ "
            "or SmoothQuant rescaled the weights."
        )
    if checkpoint.changed_settings:
        lines.append(
            f"The two configurations differ in {short_list(checkpoint.changed_settings)}, which "
            "may add to the checkpoint's KL."
        )
    if checkpoint.findings:
        lines.append(f"The checkpoint has faults: {', '.join(checkpoint.findings)}.")
    if checkpoint.changed_weights or checkpoint.findings:
        lines[-1] += f" For each tensor, run: {commands.check_command(settings)}"
    return lines


def prompts_needed(
    variants: list[VariantResult], comparisons: list[VariantRatios], prompts: int
) -> int | None:
    """Estimate how many prompts would settle what the verdict leaves open, if it leaves any."""
    kept = {each.name: each for each in variants[1:] if each.router != "quantized"}
    judged = kept.values() or variants
    needs = [each.full_kl.prompts_needed(prompts, TIS_KL, SEARCH_KL) for each in judged]
    for each in comparisons:
        if each.baseline != variants[0].name:
            ratios = [each.full_kl_ratio, each.changed_expert_sets_ratio]
        else:
            ratios = [each.full_kl_ratio] if each.variant in kept else []
        needs += [ratio.prompts_needed(prompts, 1) for ratio in ratios if ratio]
    return max(filter(None, needs), default=None)


def _too_few(prompts: int, needed: int) -> str:
    if prompts < MIN_PROMPTS:
        cause = f"Intervals need at least {MIN_PROMPTS} prompts; this audit had {prompts}."
    else:
        cause = f"With {prompts}, some intervals are too wide to decide."
    most = f", but an audit compares at most {COMMON_ROLLOUTS}" if needed > COMMON_ROLLOUTS else ""
    return (
        f"Too few prompts. {cause} It would take about {needed:,}{most}; --limit and "
        "--prompts FILE give more."
    )


def _times(value: float) -> str:
    return f"{value:,.0f}×" if value >= 20 else f"{value:.2f}×"


def _with_interval(estimate: Estimate) -> str:
    value = _times(estimate.value)
    if estimate.low is None or estimate.high is None:
        return value
    return f"{value}, 95% interval {_times(estimate.low)} to {_times(estimate.high)}"


def _difference(ratio: Estimate | None, baseline: str, prompts: int) -> str:
    """Word what a paired ratio shows, as the predicate of a sentence."""
    if ratio is None:
        return f"cannot be compared with {baseline}, which is zero"
    if ratio.excludes(1):
        return f"is {'above' if ratio.value > 1 else 'below'} {baseline} ({_with_interval(ratio)})"
    if ratio.prompts_needed(prompts, 1):
        return f"needs more prompts to be compared with {baseline} ({_with_interval(ratio)})"
    if ratio.value == 0:
        return f"is zero, unlike {baseline}"
    return f"cannot be told apart from {baseline} ({_with_interval(ratio)})"


def _describe_speed(speed: Speed | None) -> str:
    if not (speed and speed.ratios):
        return "Its speed is not compared, for want of memory to hold bf16 beside it."
    least, most = min(speed.ratios), max(speed.ratios)
    spread = f"{_times(least)} to {_times(most)} in {len(speed.ratios)} timings"
    if speed.ratio is None:
        return f"No claim is made about its speed, as the machine was not steady ({spread})."
    if least <= 1 <= most:
        return f"It is not clearly faster or slower here ({spread})."
    return f"It decodes at {_times(speed.ratio)} the speed here ({spread})."


def _describe_cost(variant: VariantResult, baseline: VariantResult) -> str:
    name = "the checkpoint" if variant.router == "stored" else variant.format
    return (
        f"Against bf16, {name} takes {variant.weight_bytes / baseline.weight_bytes:.0%} "
        f"of the weight memory. {_describe_speed(variant.speed)}"
    )


def _describe_kl(variant: VariantResult, comparison: VariantRatios, prompts: int) -> str:
    kl = variant.full_kl
    difference = _difference(comparison.full_kl_ratio, "the floor", prompts)
    text = f"Its KL of {kl.value:.2g} {difference}."
    if kl.high is None:
        return text
    if (handling := handling_for(kl.high)) == "tis":
        return (
            f"{text} That is within {TIS_KL:g}, so truncated importance sampling is enough: a cap "
            f"of {TIS_CAP:g} would touch {variant.tis_capped:.1%} of tokens."
        )
    limit = TIS_KL if handling == "plan" else SEARCH_KL
    remedy = "a searched plan or exact mode" if handling == "plan" else "exact mode"
    verb = "is" if kl.excludes(limit) else "may be"
    return f"{text} That {verb} above {limit:g}, which calls for {remedy}."


def _describe_remade(
    stored: VariantResult, remade: VariantResult, comparison: VariantRatios, prompts: int
) -> str:
    baseline = f"that of {remade.format} made from the source"
    return (
        f"The checkpoint's KL {_difference(comparison.full_kl_ratio, baseline, prompts)}, with "
        f"{stored.weight_bytes / remade.weight_bytes:.0%} of that one's weight memory."
    )


def _describe_router(
    quantized: VariantResult, kept: VariantResult, comparison: VariantRatios, prompts: int
) -> str:
    saving = 1 - quantized.weight_bytes / kept.weight_bytes
    kl = _difference(comparison.full_kl_ratio, "that with it kept", prompts)
    experts = _difference(comparison.changed_expert_sets_ratio, "that with it kept", prompts)
    return (
        f"In {kept.format} with the router quantized, the KL {kl}, and the share of changed "
        f"expert sets {experts}. Quantizing it saves only {saving:.2%} of the weights, so "
        "keep the router."
    )
