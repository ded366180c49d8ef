"""`lowroll check`: all that is wrong with anyone's checkpoint, in one pass over its tensors."""

from lowroll.conversion.check.checker import check
from lowroll.conversion.check.report import Finding, Report
