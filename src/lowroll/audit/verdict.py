"""The findings in plain words, claiming no difference that the intervals do not support."""

from lowroll.audit.results import TIS_CAP, Comparison, Finding
from lowroll.audit.statistics import LEAST_PROMPTS, Estimate

# verl's documentation warns beyond these.
_KL_WARNING, _CHI2_WARNING = 0.1, 1.0
# Speed is timed once, and that varies about this much on a busy machine.
_SPEED_NOISE = 1.15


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
            lines.append(_on_router(finding, by_name[comparison.baseline], comparison))
        elif finding.router != "quantized":
            lines += [_on_format(finding, baseline, comparison), _advice(finding)]
            lines += [" ".join(finding.calibration)] if finding.calibration else []
    if prompts < LEAST_PROMPTS:
        lines.append(f"Intervals need at least {LEAST_PROMPTS} prompts; this audit had {prompts}.")
    return lines


def _times(value: float) -> str:
    return f"{value:,.0f}×" if value >= 20 else f"{value:.2f}×"


def _ratio(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return _times(estimate.value)
    return (
        f"{_times(estimate.value)}, 95% interval {_times(estimate.low)} to {_times(estimate.high)}"
    )


def _difference(ratio: Estimate | None, baseline: str) -> str:
    if ratio is None:
        return f"cannot be compared with {baseline}, which is zero"
    if not ratio.excludes(1):
        return f"cannot be told apart from {baseline} ({_ratio(ratio)})"
    return f"is {'above' if ratio.value > 1 else 'below'} {baseline} ({_ratio(ratio)})"


def _on_format(finding: Finding, baseline: Finding, comparison: Comparison) -> str:
    speed = finding.tokens_per_second / baseline.tokens_per_second
    noise = " (within timing noise)" if 1 / _SPEED_NOISE < speed < _SPEED_NOISE else ""
    return (
        f"Against bf16, {finding.format} takes {finding.weight_bytes / baseline.weight_bytes:.0%} "
        f"of the weight memory and runs at {_times(speed)} the speed here{noise}. Its KL of "
        f"{finding.full_kl.value:.2g} {_difference(comparison.full_kl_ratio, 'the floor')}."
    )


def _advice(finding: Finding) -> str:
    chi2 = finding.mismatch["rollout_corr/chi2_token"]
    if abs(finding.kl) > _KL_WARNING or chi2 is None or chi2 > _CHI2_WARNING:
        return (
            f"That is past where verl warns (|kl| above {_KL_WARNING} or chi2_token above "
            f"{_CHI2_WARNING:g}): keep more layers with --keep before training on these rollouts."
        )
    return (
        f"That is below where verl warns (|kl| of {_KL_WARNING}). Correct for it with truncated "
        f"importance sampling: a cap of {TIS_CAP:g} would touch {finding.tis_capped:.1%} of tokens."
    )


def _on_router(quantized: Finding, kept: Finding, comparison: Comparison) -> str:
    saving = 1 - quantized.weight_bytes / kept.weight_bytes
    kl = _difference(comparison.full_kl_ratio, "that with it kept")
    experts = _difference(comparison.changed_expert_sets_ratio, "that with it kept")
    return (
        f"With the router quantized, the KL {kl}, and the share of changed expert sets {experts}. "
        f"Quantizing it saves only {saving:.2%} of the weights, so keep the router."
    )
