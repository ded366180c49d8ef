"""`lowroll check`: all that is wrong with anyone's checkpoint, in one pass over its tensors."""

from lowroll.checkpoint.check.report import Finding, Report
from lowroll.checkpoint.check.run import check

__all__ = ["Finding", "Report", "check"]
