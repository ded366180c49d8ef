"""An audit's output: its table of figures, and the folder with report.html and audit.json."""

import json
import tempfile
from contextlib import ExitStack
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from lowroll.analysis.audit.plots import explanation_plots, variant_plots
from lowroll.analysis.audit.results import CHECKPOINT_PLAN, TIS_CAP, AuditResult, VariantResult
from lowroll.errors import LowrollError
from lowroll.planning import plan_file
from lowroll.utils.files import atomic_write
from lowroll.utils.memory import format_bytes

_REPORT = "report.html"
_DATA = "audit.json"


def table_rows(audit: AuditResult) -> list[list[str]]:
    """Lay out a header and a row for each figure, with a column for each variant."""
    columns = [_table_column(variant) for variant in audit.variants]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [["", *(variant.name for variant in audit.variants)], *rows]


def _table_column(variant: VariantResult) -> dict[str, str]:
    speed = variant.speed
    to_bf16 = "-"
    if speed and speed.ratios:
        spread = f"{min(speed.ratios):.2f}× – {max(speed.ratios):.2f}×"
        to_bf16 = spread if speed.ratio else "unsteady"
    kl = variant.full_kl
    changed = variant.changed_expert_sets
    return {
        "tokens/s": f"{min(speed.timings):,.0f} – {max(speed.timings):,.0f}" if speed else "-",
        "  against bf16": to_bf16,
        "weights": format_bytes(variant.weight_bytes),
        "kl": f"{variant.kl:.2e}",
        "k3_kl": f"{variant.k3_kl:.2e}",
        "full-vocabulary KL": f"{kl.value:.2e}",
        "  95% interval": "-" if kl.low is None else f"{kl.low:.1e} – {kl.high:.1e}",
        "changed expert sets": f"{changed.value:.1%}" if changed else "-",
        "capped by TIS": f"{variant.tis_capped:.2%}",
    }


def _render_html(audit: AuditResult) -> str:
    """Render the report as one page that loads nothing. What a user or a model wrote is escaped."""
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        audit=audit,
        table=table_rows(audit),
        plots=variant_plots(audit.variants),
        cap=TIS_CAP,
        explanation_plots=explanation_plots,
    )


class ReportFolder:
    """The folder for a report. It is checked at once, but nothing in it changes before `write`."""

    def __init__(self, path: Path | None, overwrite: bool) -> None:
        self.path = path or Path("lowroll-audit", f"{datetime.now():%Y%m%d-%H%M%S}")
        self.report = self.path / _REPORT
        try:
            if not overwrite and any((self.path / name).exists() for name in (_REPORT, _DATA)):
                raise LowrollError(
                    f"{self.path} already holds an audit. Change --out, or pass --overwrite."
                )
            nearest = next(p for p in (self.path, *self.path.parents) if p.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> LowrollError:
        return LowrollError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.")

    def write(self, audit: AuditResult) -> None:
        """Write both files and any plan for the recommended commands, each whole or not at all."""
        contents = {
            _DATA: json.dumps(audit.document(), indent=2) + "\n",
            _REPORT: _render_html(audit),
        }
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if plan := audit.recommendation.plan:
                plan_file.save(plan, audit.settings.source, self.path / CHECKPOINT_PLAN)
            with ExitStack() as stack:
                for name, text in contents.items():
                    draft = stack.enter_context(atomic_write(self.path / name))
                    draft.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise self._unwritable(error) from error
