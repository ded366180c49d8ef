"""An audit's folder: report.html and audit.json, each whole or absent."""

import json
import tempfile
from contextlib import ExitStack
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from lowroll.analysis.audit.plots import explanation_plots, plots
from lowroll.analysis.audit.results import TIS_CAP, Audit
from lowroll.analysis.audit.table import table_rows
from lowroll.errors import LowrollError
from lowroll.utils.files import atomic_write

_REPORT, _DATA = "report.html", "audit.json"


def render(audit: Audit) -> str:
    """One page that loads nothing. Whatever a user or a model wrote is escaped."""
    source = files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        audit=audit,
        table=table_rows(audit),
        plots=plots(audit.variants),
        cap=TIS_CAP,
        explanation_plots=explanation_plots,
    )


class ReportFolder:
    """Checks at once that the folder can take a report, and touches nothing until `write`."""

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

    def write(self, audit: Audit) -> None:
        contents = {_DATA: json.dumps(audit.document(), indent=2) + "\n", _REPORT: render(audit)}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                for name, text in contents.items():
                    draft = stack.enter_context(atomic_write(self.path / name))
                    draft.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise self._unwritable(error) from error
