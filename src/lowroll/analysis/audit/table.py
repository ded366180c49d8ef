"""The one table of figures, for the terminal and the report alike."""

from lowroll.analysis.audit.results import Audit, Finding
from lowroll.analysis.audit.timing import Speed
from lowroll.analysis.statistics import Estimate
from lowroll.utils.memory import format_bytes


def _interval(estimate: Estimate | None, spec: str) -> str:
    if estimate is None or estimate.low is None:
        return "-"
    return f"{estimate.low:{spec}} – {estimate.high:{spec}}"


def _timings(speed: Speed | None) -> str:
    return f"{min(speed.timings):,.0f} – {max(speed.timings):,.0f}" if speed else "-"


def _to_bf16(speed: Speed | None) -> str:
    if not (speed and speed.ratios):
        return "-"
    return f"{min(speed.ratios):.2f}× – {max(speed.ratios):.2f}×" if speed.ratio else "unsteady"


def _column(finding: Finding) -> dict[str, str]:
    changed = finding.changed_expert_sets
    return {
        "tokens/s": _timings(finding.speed),
        "  against bf16": _to_bf16(finding.speed),
        "weights": format_bytes(finding.weight_bytes),
        "kl": f"{finding.kl:.2e}",
        "k3_kl": f"{finding.k3_kl:.2e}",
        "full-vocabulary KL": f"{finding.full_kl.value:.2e}",
        "  95% interval": _interval(finding.full_kl, ".1e"),
        "changed expert sets": f"{changed.value:.1%}" if changed else "-",
        "capped by TIS": f"{finding.tis_capped:.2%}",
    }


def table_rows(audit: Audit) -> list[list[str]]:
    """A header, then a row for each figure, with a column for each variant."""
    columns = [_column(finding) for finding in audit.variants]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [["", *(finding.name for finding in audit.variants)], *rows]
