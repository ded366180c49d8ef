"""The findings in plain words, claiming no difference that the intervals do not support."""

from lowroll.analysis.audit.advice import SEARCH_KL, TIS_KL, band
from lowroll.analysis.audit.results import COMMON_ROLLOUTS, TIS_CAP, Comparison, Finding
from lowroll.analysis.audit.timing import Speed
from lowroll.analysis.statistics import LEAST_PROMPTS, Estimate


def verdict(findings: list[Finding], comparisons: list[Comparison], prompts: int) -> list[str]:
    """`findings` begins with BF16."""
    baseline, by_name = findings[0], {finding.name: finding for finding in findings}
    lines = [
        f"With no quantization the mismatch is a KL of {baseline.full_kl.value:.2g} a token. "
        "That is the floor."
    ]
    for comparison in comparisons:
        finding = by_name[comparison.variant]
        if comparison.baseline != baseline.name:
            lines.append(_on_router(finding, by_name[comparison.baseline], comparison, prompts))
        elif finding.router != "quantized":
            lines.append(f"{_on_cost(finding, baseline)} {_on_kl(finding, comparison, prompts)}")
            lines += [" ".join(finding.calibration)] if finding.calibration else []
    if needed := prompts_needed(findings, comparisons, prompts):
        lines.append(_too_few(prompts, needed))
    return lines


def prompts_needed(
    findings: list[Finding], comparisons: list[Comparison], prompts: int
) -> int | None:
    """Estimate how many prompts would settle what the verdict leaves open, if it leaves any."""
    kept = {each.name: each for each in findings if each.router != "quantized"}
    needs = [
        each.full_kl.prompts_needed(prompts, TIS_KL, SEARCH_KL)
        for each in list(kept.values())[1:] or findings
    ]
    for each in comparisons:
        if each.baseline != findings[0].name:
            ratios = [each.full_kl_ratio, each.changed_expert_sets_ratio]
        else:
            ratios = [each.full_kl_ratio] if each.variant in kept else []
        needs += [ratio.prompts_needed(prompts, 1) for ratio in ratios if ratio]
    return max(filter(None, needs), default=None)


def _too_few(prompts: int, needed: int) -> str:
    if prompts < LEAST_PROMPTS:
        cause = f"Intervals need at least {LEAST_PROMPTS} prompts; this audit had {prompts}."
    else:
        cause = f"With {prompts}, some intervals are too wide to decide."
    most = f", but an audit compares at most {COMMON_ROLLOUTS}" * (needed > COMMON_ROLLOUTS)
    return (
        f"Too few prompts. {cause} It would take about {needed:,}{most}; --limit and "
        "--prompts FILE give more."
    )


def _times(value: float) -> str:
    return f"{value:,.0f}×" if value >= 20 else f"{value:.2f}×"


def _ratio(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return _times(estimate.value)
    return (
        f"{_times(estimate.value)}, 95% interval {_times(estimate.low)} to {_times(estimate.high)}"
    )


def _difference(ratio: Estimate | None, baseline: str, prompts: int) -> str:
    if ratio is None:
        return f"cannot be compared with {baseline}, which is zero"
    if ratio.excludes(1):
        return f"is {'above' if ratio.value > 1 else 'below'} {baseline} ({_ratio(ratio)})"
    if ratio.prompts_needed(prompts, 1):
        return f"needs more prompts to be compared with {baseline} ({_ratio(ratio)})"
    if ratio.value == 0:
        return f"is zero, unlike {baseline}"
    return f"cannot be told apart from {baseline} ({_ratio(ratio)})"


def _on_speed(speed: Speed | None) -> str:
    if not (speed and speed.ratios):
        return "Its speed is not compared, for want of memory to hold bf16 beside it."
    least, most = min(speed.ratios), max(speed.ratios)
    spread = f"{_times(least)} to {_times(most)} in {len(speed.ratios)} timings"
    if speed.ratio is None:
        return f"No claim is made about its speed, as the machine was not steady ({spread})."
    if least <= 1 <= most:
        return f"It is not clearly faster or slower here ({spread})."
    return f"It decodes at {_times(speed.ratio)} the speed here ({spread})."


def _on_cost(finding: Finding, baseline: Finding) -> str:
    return (
        f"Against bf16, {finding.format} takes {finding.weight_bytes / baseline.weight_bytes:.0%} "
        f"of the weight memory. {_on_speed(finding.speed)}"
    )


def _on_kl(finding: Finding, comparison: Comparison, prompts: int) -> str:
    kl = finding.full_kl
    found = (
        f"Its KL of {kl.value:.2g} {_difference(comparison.full_kl_ratio, 'the floor', prompts)}."
    )
    if kl.high is None:
        return found
    if (handling := band(kl.high)) == "tis":
        return (
            f"{found} That is within {TIS_KL:g}, so truncated importance sampling is enough: a cap "
            f"of {TIS_CAP:g} would touch {finding.tis_capped:.1%} of tokens."
        )
    limit, remedy = (
        (TIS_KL, "a searched plan or exact mode")
        if handling == "plan"
        else (SEARCH_KL, "exact mode")
    )
    verb = "is" if kl.excludes(limit) else "may be"
    return f"{found} That {verb} above {limit:g}, which calls for {remedy}."


def _on_router(quantized: Finding, kept: Finding, comparison: Comparison, prompts: int) -> str:
    saving = 1 - quantized.weight_bytes / kept.weight_bytes
    kl = _difference(comparison.full_kl_ratio, "that with it kept", prompts)
    experts = _difference(comparison.changed_expert_sets_ratio, "that with it kept", prompts)
    return (
        f"In {kept.format} with the router quantized, the KL {kl}, and the share of changed "
        f"expert sets {experts}. Quantizing it saves only {saving:.2%} of the weights, so "
        "keep the router."
    )
